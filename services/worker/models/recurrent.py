"""Mixers that keep a state of fixed size in place of keys and values: the gated delta net and Mamba2."""

import math

import torch
from torch import Tensor

from kvbaton.errors import StartupError

from ..kernels.operands import Batch, Linear, Norm
from ..kernels.recurrent_operands import COLUMN_RUN, Columns, Recurrence, Sizes
from .parts import Parts

_LARGEST_KEY = 256  # a program holds whole rows of a matrix in its registers
# The config's fields, in the order of `Sizes`.
_DELTA_FIELDS = (
    *("linear_num_value_heads", "linear_num_key_heads"),
    *("linear_key_head_dim", "linear_value_head_dim", "linear_conv_kernel_dim"),
)
_MAMBA_FIELDS = ("mamba_n_heads", "mamba_n_groups", "mamba_d_state", "mamba_d_head", "mamba_d_conv")


class Recurrent:
    def __init__(
        self,
        parts: Parts,
        name: str,
        sizes: Sizes,
        inputs: Linear,
        columns: Columns,
        *,
        filter_bias: bool = False,
    ) -> None:
        """`name` is the mixer's. `columns` describes the outputs of `inputs`."""
        loader = parts.loader

        def by_head(weight: str) -> Tensor:
            return loader.tensor(name + weight, sizes.heads, dtype=torch.float32)

        parts.require("hidden_act", "silu", "swish")
        self._kernels, self._inputs = parts.kernels, inputs
        self._convolution, self._recurrent = parts.pair("convolution"), parts.pair("recurrent")
        self._layer = Recurrence(
            sizes,
            columns,
            filters=loader.tensor(f"{name}conv1d.weight", sizes.channels, 1, sizes.taps),
            filter_bias=loader.tensor(f"{name}conv1d.bias", sizes.channels) if filter_bias else None,
            log_decay=by_head("A_log"),
            step_bias=by_head("dt_bias"),
            skip=None if sizes.delta else by_head("D"),
        )
        # Granite norms all heads together, however many groups it has.
        gain = loader.tensor(f"{name}norm.weight", sizes.value_dim if sizes.delta else sizes.values)
        self._norm = Norm(gain, float(parts.config.rms_norm_eps))
        self.out = loader.linear(name, {"out_proj": parts.hidden}, sizes.values, inputs.bias is not None)
        self._matrices, self._past = (
            parts.storage.state(rows, sizes.key_dim, dtype=torch.float32)
            for rows in (sizes.values, (sizes.taps - 1) * sizes.channel_rows)
        )

    def mix(self, x: Tensor, norm: Norm, batch: Batch) -> Tensor:
        layer, projected = self._layer, self._kernels.norm_linear(x, norm, self._inputs)
        mixed = self._convolution.convolve(projected, layer, self._past.place(batch), batch)
        found = self._recurrent.recur(mixed, projected, layer, self._matrices.place(batch), batch)
        return self._recurrent.gated_norm(found, projected, layer, self._norm)


def delta_net(parts: Parts, name: str, *, by_key_head: bool) -> Recurrent:
    """`name` is the layer's. With `by_key_head`, two matrices hold all projections, one key head after another."""
    name, sizes = f"{name}linear_attn.", _sizes(parts, True, _DELTA_FIELDS)
    wide, heads = sizes.channels + sizes.values, sizes.heads
    order = torch.arange(wide + 2 * heads)
    if by_key_head:
        outputs = {"in_proj_qkvz": wide, "in_proj_ba": 2 * heads}
        widths = [sizes.key_dim] * 2 + [sizes.values // sizes.groups] * 2
        vectors, scalars = (each.view(sizes.groups, -1) for each in order.split([wide, 2 * heads]))
        order = torch.cat([each.flatten() for each in (*vectors.split(widths, 1), *scalars.chunk(2, 1))])
    else:
        outputs = {
            "in_proj_qkv": sizes.channels,
            "in_proj_z": sizes.values,
            "in_proj_b": heads,
            "in_proj_a": heads,
        }
    channels, gates, rates, steps = _split(parts, order, sizes.channels, sizes.values, heads, heads)
    inputs = parts.loader.linear(name, outputs, parts.hidden)
    return Recurrent(parts, name, sizes, inputs, Columns(channels, gates, steps, rates))


def mamba2(parts: Parts, name: str) -> Recurrent:
    """`name` is the layer's."""
    name, sizes, config = f"{name}mamba.", _sizes(parts, False, _MAMBA_FIELDS), parts.config
    # `transformers` applies any other limit in prefill only, so results would depend on the chunks.
    parts.require("time_step_limit", (0.0, math.inf), None)
    widths = sizes.values, sizes.channels, sizes.heads
    gates, channels, steps = _split(parts, torch.arange(sum(widths)), *widths)
    inputs = parts.loader.linear(name, {"in_proj": sum(widths)}, parts.hidden, bool(config.mamba_proj_bias))
    columns = Columns(channels, gates, steps, None)
    return Recurrent(parts, name, sizes, inputs, columns, filter_bias=bool(config.mamba_conv_bias))


def _split(parts: Parts, order: Tensor, *widths: int) -> list[Tensor]:
    return [each.to(parts.device, torch.int32) for each in order.split(widths)]


def _sizes(parts: Parts, delta: bool, fields: tuple[str, ...]) -> Sizes:
    heads, groups, key_dim, value_dim, taps = fields
    sizes = Sizes(delta, *map(parts.count, fields))
    keys_fit = sizes.key_dim.bit_count() == 1 and COLUMN_RUN <= sizes.key_dim <= _LARGEST_KEY
    for field, holds, rule in (
        (heads, sizes.heads % sizes.groups == 0, f"a multiple of its {groups}"),
        (key_dim, keys_fit, f"a power of two from {COLUMN_RUN} to {_LARGEST_KEY}"),
        (value_dim, sizes.value_dim % COLUMN_RUN == 0, f"a multiple of {COLUMN_RUN}"),
        (taps, sizes.taps > 1, "at least 2"),
    ):
        if not holds:
            raise StartupError(f"the config's {field} must be {rule}, not {parts.count(field)}")
    return sizes
