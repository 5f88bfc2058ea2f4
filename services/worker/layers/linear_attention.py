"""Mixers that keep a state of fixed size in place of keys and values: the gated delta net and Mamba2."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kvbaton.errors import StartupError

from ..distributed.partition import scaled
from ..kernels.operands import Batch, Linear, Norm
from ..kernels.recurrent_operands import COLUMN_RUN, Columns, Recurrence, Sizes
from ..model_loader.safetensors_reader import Part
from .build_context import BuildContext

_LARGEST_KEY = 256  # a program holds whole rows of a matrix in its registers
# The config's fields, in the order of `Sizes`.
_DELTA_FIELDS = (
    *("linear_num_value_heads", "linear_num_key_heads"),
    *("linear_key_head_dim", "linear_value_head_dim", "linear_conv_kernel_dim"),
)
_MAMBA_FIELDS = ("mamba_n_heads", "mamba_n_groups", "mamba_d_state", "mamba_d_head", "mamba_d_conv")


class Share(NamedTuple):
    """The heads of a layer that this rank holds."""

    whole: Sizes
    heads: range
    groups: range

    @property
    def sizes(self) -> Sizes:
        return self.whole._replace(heads=len(self.heads), groups=len(self.groups))

    @property
    def values(self) -> range:
        return scaled(self.heads, self.whole.value_dim)

    def channels(self, offset: int = 0) -> tuple[range, ...]:
        """Its runs of the queries, keys and values, in the order of the whole layer's."""
        whole = self.whole
        runs = [scaled(self.groups, whole.key_dim, offset + start) for start in whole.starts[:2]]
        return tuple(
            sorted([*runs, scaled(self.values, 1, offset + whole.starts[2])], key=lambda run: run.start)
        )


class Recurrent:
    def __init__(
        self,
        parts: BuildContext,
        name: str,
        share: Share,
        inputs: Linear,
        columns: Columns,
        *,
        filter_bias: bool = False,
    ) -> None:
        """`name` is the mixer's. `columns` describes the outputs of `inputs`."""
        loader, whole, sizes = parts.loader, share.whole, share.sizes

        def by_head(weight: str) -> Tensor:
            return loader.part(name + weight, Part((whole.heads,), 0, (share.heads,)), torch.float32)

        def by_channel(weight: str, *rest: int) -> Tensor:
            return loader.part(name + weight, Part((whole.channels, *rest), 0, share.channels()))

        parts.require("hidden_act", "silu", "swish")
        self._kernels, self._ranks, self._inputs = parts.kernels, parts.ranks, inputs
        self._convolution, self._recurrent = parts.pair("convolution"), parts.pair("recurrent")
        self._layer = Recurrence(
            sizes,
            columns,
            filters=by_channel("conv1d.weight", 1, sizes.taps),
            filter_bias=by_channel("conv1d.bias") if filter_bias else None,
            log_decay=by_head("A_log"),
            step_bias=by_head("dt_bias"),
            skip=None if sizes.delta else by_head("D"),
        )
        # Granite norms all heads together, however many groups it has.
        width, run = (
            (whole.value_dim, range(whole.value_dim)) if sizes.delta else (whole.values, share.values)
        )
        self._norm = Norm(
            loader.part(f"{name}norm.weight", Part((width,), 0, (run,))), float(parts.config.rms_norm_eps)
        )
        self.out = loader.linear(
            name, {"out_proj": parts.hidden}, whole.values, inputs.bias is not None, columns=share.values
        )
        self._matrices = parts.storage.state(
            f"{name}matrices", sizes.values, sizes.key_dim, {0: (scaled(share.values, sizes.key_dim),)}
        )
        line, taps = sizes.channel_rows * sizes.key_dim, range(sizes.taps - 1)
        past = {tap * line: share.channels(tap * whole.channels) for tap in taps}
        self._past = parts.storage.state(f"{name}past", len(taps) * sizes.channel_rows, sizes.key_dim, past)

    def mix(self, x: Tensor, norm: Norm, batch: Batch) -> Tensor:
        layer, projected = self._layer, self._kernels.norm_linear(x, norm, self._inputs)
        mixed = self._convolution.convolve(projected, layer, self._past.place(batch), batch)
        found = self._recurrent.recur(mixed, projected, layer, self._matrices.place(batch), batch)
        if layer.sizes.delta or self._ranks.sizes.tp == 1:
            return self._recurrent.gated_norm(found, projected, layer, self._norm)
        gated = found.float() * F.silu(projected.index_select(1, layer.columns.gates).float())
        squares = self._ranks.sum(gated.square().mean(1, keepdim=True)) / self._ranks.sizes.tp
        return (gated * (squares + self._norm.eps).rsqrt() * self._norm.weight).to(found.dtype)


def delta_net(parts: BuildContext, name: str, *, by_key_head: bool) -> Recurrent:
    """`name` is the layer's. With `by_key_head`, two matrices hold all projections, one key head after another."""
    name, share = f"{name}linear_attn.", _share(parts, True, _DELTA_FIELDS)
    whole, sizes = share.whole, share.sizes
    wide, heads = sizes.channels + sizes.values, sizes.heads
    order = torch.arange(wide + 2 * heads)
    if by_key_head:
        outputs = {"in_proj_qkvz": whole.channels + whole.values, "in_proj_ba": 2 * whole.heads}
        runs = [_by_key_head(share, 2 * whole.key_dim, whole.value_dim), _by_key_head(share, 0, 1)]
        widths = [sizes.key_dim] * 2 + [sizes.values // sizes.groups] * 2
        vectors, scalars = (each.view(sizes.groups, -1) for each in order.split([wide, 2 * heads]))
        order = torch.cat([each.flatten() for each in (*vectors.split(widths, 1), *scalars.chunk(2, 1))])
    else:
        outputs = {
            "in_proj_qkv": whole.channels,
            "in_proj_z": whole.values,
            "in_proj_b": whole.heads,
            "in_proj_a": whole.heads,
        }
        runs = [share.channels(), (share.values,), (share.heads,), (share.heads,)]
    channels, gates, rates, steps = _split(parts, order, sizes.channels, sizes.values, heads, heads)
    inputs = parts.loader.linear(name, outputs, parts.hidden, rows=dict(zip(outputs, runs, strict=True)))
    return Recurrent(parts, name, share, inputs, Columns(channels, gates, steps, rates))


def _by_key_head(share: Share, common: int, of_head: int) -> tuple[range, ...]:
    """Of a matrix in which each key head has `common` rows, then two stretches of `of_head` for each value head."""
    members = share.whole.heads // share.whole.groups
    height = common + 2 * members * of_head
    if len(share.heads) >= members:
        return (scaled(share.groups, height),)
    start, first = share.groups.start * height, share.heads.start % members
    own = range(first, first + len(share.heads))
    stretches = (scaled(own, of_head, start + common + half * members * of_head) for half in range(2))
    return range(start, start + common), *stretches


def mamba2(parts: BuildContext, name: str) -> Recurrent:
    """`name` is the layer's."""
    name, share, config = f"{name}mamba.", _share(parts, False, _MAMBA_FIELDS), parts.config
    # `transformers` applies any other limit in prefill only, so results would depend on the chunks.
    parts.require("time_step_limit", (0.0, math.inf), None)
    whole, sizes = share.whole, share.sizes
    widths, before_steps = (sizes.values, sizes.channels, sizes.heads), whole.values + whole.channels
    gates, channels, steps = _split(parts, torch.arange(sum(widths)), *widths)
    rows = {"in_proj": (share.values, *share.channels(whole.values), scaled(share.heads, 1, before_steps))}
    inputs = parts.loader.linear(
        name, {"in_proj": before_steps + whole.heads}, parts.hidden, bool(config.mamba_proj_bias), rows
    )
    columns = Columns(channels, gates, steps, None)
    return Recurrent(parts, name, share, inputs, columns, filter_bias=bool(config.mamba_conv_bias))


def _split(parts: BuildContext, order: Tensor, *widths: int) -> list[Tensor]:
    return [each.to(parts.device, torch.int32) for each in order.split(widths)]


def _share(parts: BuildContext, delta: bool, fields: tuple[str, ...]) -> Share:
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
    own = parts.ranks.heads(sizes.heads, "recurrent heads")
    return Share(sizes, own, parts.ranks.heads(sizes.groups, "recurrent key heads", shareable=True))
