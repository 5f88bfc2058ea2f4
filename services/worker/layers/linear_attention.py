"""Blocks that keep a state of fixed size in place of keys and values: the gated delta net and Mamba2."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kvbaton.errors import StartupError

from ..distributed.partition import scaled
from ..distributed.weight_shard import WeightShard
from ..kernels.operands import Batch, Norm
from ..kernels.recurrent_operands import COLUMN_RUN, Columns, Recurrence, Sizes
from .build_context import BuildContext
from .linear import Linear

_LARGEST_KEY = 256  # a program holds whole rows of a matrix in its registers
# The config's fields, in the order of `Sizes`.
_DELTA_FIELDS = (
    *("linear_num_value_heads", "linear_num_key_heads"),
    *("linear_key_head_dim", "linear_value_head_dim", "linear_conv_kernel_dim"),
)
_MAMBA_FIELDS = ("mamba_n_heads", "mamba_n_groups", "mamba_d_state", "mamba_d_head", "mamba_d_conv")


class LocalHeads(NamedTuple):
    """The heads of a block that this TP rank holds."""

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
        """Its ranges of the whole layer's query, key and value channels, in order."""
        whole = self.whole
        runs = [scaled(self.groups, whole.key_dim, offset + start) for start in whole.starts[:2]]
        return tuple(
            sorted([*runs, scaled(self.values, 1, offset + whole.starts[2])], key=lambda run: run.start)
        )


class LinearAttention:
    """A Mamba2 or gated delta net block: a projection, a convolution, a recurrence, a gated norm and `out`."""

    def __init__(
        self,
        ctx: BuildContext,
        name: str,
        local: LocalHeads,
        inputs: Linear,
        columns: Columns,
        *,
        filter_bias: bool = False,
        out_bias: bool = False,
        norm_by_group: bool = False,
    ) -> None:
        """`name` is the block's. `columns` describes the outputs of `inputs`."""
        loader, whole, sizes = ctx.loader, local.whole, local.sizes

        def by_head(weight: str) -> Tensor:
            return loader.shard(name + weight, WeightShard((whole.heads,), 0, (local.heads,)), torch.float32)

        def by_channel(weight: str, *rest: int) -> Tensor:
            return loader.shard(name + weight, WeightShard((whole.channels, *rest), 0, local.channels()))

        ctx.require("hidden_act", "silu", "swish")
        self._backend, self._ranks, self._inputs = ctx.attention, ctx.ranks, inputs
        self._gated_norm = ctx.pair("recurrent").gated_norm
        self.recurrence = Recurrence(
            sizes,
            columns,
            filters=by_channel("conv1d.weight", 1, sizes.taps),
            filter_bias=by_channel("conv1d.bias") if filter_bias else None,
            log_decay=by_head("A_log"),
            step_bias=by_head("dt_bias"),
            skip=None if sizes.delta else by_head("D"),
        )
        self.norm_spans_ranks = not (sizes.delta or norm_by_group) and ctx.ranks.sizes.tp > 1
        groups = sizes.groups if norm_by_group else 1
        self._norm_width = sizes.value_dim if sizes.delta else sizes.values // groups
        width, run = (
            (whole.value_dim, range(whole.value_dim)) if sizes.delta else (whole.values, local.values)
        )
        self._norm = Norm(
            loader.shard(f"{name}norm.weight", WeightShard((width,), 0, (run,))),
            float(ctx.config.rms_norm_eps),
        )
        self.out = ctx.linear(name, {"out_proj": ctx.hidden}, whole.values, out_bias, columns=local.values)
        self.ssm_state = ctx.kv_layout.state(
            f"{name}matrices", sizes.values, sizes.key_dim, {0: (scaled(local.values, sizes.key_dim),)}
        )
        line, taps = sizes.channel_rows * sizes.key_dim, range(sizes.taps - 1)
        past = {tap * line: local.channels(tap * whole.channels) for tap in taps}
        self.conv_state = ctx.kv_layout.state(
            f"{name}past", len(taps) * sizes.channel_rows, sizes.key_dim, past
        )

    def forward(self, x: Tensor, norm: Norm, batch: Batch) -> Tensor:
        layer, projected = self.recurrence, self._inputs(x, batch.lora, norm)
        states = self.conv_state.operands(batch), self.ssm_state.operands(batch)
        out = self._backend.attend_linear(projected, layer, *states, batch)
        if not self.norm_spans_ranks:
            return self._gated_norm(out, projected, layer, self._norm, self._norm_width)
        gated = out.float() * F.silu(projected.index_select(1, layer.columns.gates).float())
        squares = self._ranks.all_reduce_tp(gated.square().mean(1, keepdim=True)) / self._ranks.sizes.tp
        return (gated * (squares + self._norm.eps).rsqrt() * self._norm.weight).to(out.dtype)


def delta_net(ctx: BuildContext, name: str, *, by_key_head: bool) -> LinearAttention:
    """`name` is the layer's. With `by_key_head`, two matrices hold all projections, one key head after another."""
    name, local = f"{name}linear_attn.", _local_heads(ctx, True, _DELTA_FIELDS)
    whole, sizes = local.whole, local.sizes
    vector_width, heads = sizes.channels + sizes.values, sizes.heads
    order = torch.arange(vector_width + 2 * heads)
    if by_key_head:
        outputs = {"in_proj_qkvz": whole.channels + whole.values, "in_proj_ba": 2 * whole.heads}
        runs = [_by_key_head(local, 2 * whole.key_dim, whole.value_dim), _by_key_head(local, 0, 1)]
        widths = [sizes.key_dim] * 2 + [sizes.values // sizes.groups] * 2
        vectors, scalars = (each.view(sizes.groups, -1) for each in order.split([vector_width, 2 * heads]))
        order = torch.cat([each.flatten() for each in (*vectors.split(widths, 1), *scalars.chunk(2, 1))])
    else:
        outputs = {
            "in_proj_qkv": whole.channels,
            "in_proj_z": whole.values,
            "in_proj_b": whole.heads,
            "in_proj_a": whole.heads,
        }
        runs = [local.channels(), (local.values,), (local.heads,), (local.heads,)]
    channels, gates, rates, steps = _split(ctx, order, sizes.channels, sizes.values, heads, heads)
    inputs = ctx.linear(name, outputs, ctx.hidden, rows=dict(zip(outputs, runs, strict=True)))
    return LinearAttention(ctx, name, local, inputs, Columns(channels, gates, steps, rates))


def _by_key_head(local: LocalHeads, common: int, of_head: int) -> tuple[range, ...]:
    """This rank's rows, where each key head has `common` rows, then twice `of_head` for each of its value heads."""
    members = local.whole.heads // local.whole.groups
    height = common + 2 * members * of_head
    if len(local.heads) >= members:
        return (scaled(local.groups, height),)
    start, first = local.groups.start * height, local.heads.start % members
    own = range(first, first + len(local.heads))
    stretches = (scaled(own, of_head, start + common + half * members * of_head) for half in range(2))
    return range(start, start + common), *stretches


def mamba2(ctx: BuildContext, name: str, *, norm_by_group: bool = False) -> LinearAttention:
    """`name` is the block's. Its norm takes all heads together, or each group of them."""
    local, config = _local_heads(ctx, False, _MAMBA_FIELDS), ctx.config
    if norm_by_group:
        ctx.ranks.heads(local.whole.groups, "groups of recurrent heads")
    # `transformers` applies any other limit in prefill only, so results would depend on the chunks.
    least, most = getattr(ctx.config, "time_step_limit", None) or (0, math.inf)
    if least or most < torch.finfo(torch.float32).max:  # JSON has no infinity, so some write 1e308
        ctx.require("time_step_limit", [0.0, math.inf], None)
    whole, sizes = local.whole, local.sizes
    widths, before_steps = (sizes.values, sizes.channels, sizes.heads), whole.values + whole.channels
    gates, channels, steps = _split(ctx, torch.arange(sum(widths)), *widths)
    rows = {"in_proj": (local.values, *local.channels(whole.values), scaled(local.heads, 1, before_steps))}
    inputs = ctx.linear(
        name, {"in_proj": before_steps + whole.heads}, ctx.hidden, bool(config.mamba_proj_bias), rows
    )
    columns = Columns(channels, gates, steps, None)
    return LinearAttention(
        ctx,
        name,
        local,
        inputs,
        columns,
        filter_bias=bool(config.mamba_conv_bias),
        out_bias=bool(config.mamba_proj_bias),
        norm_by_group=norm_by_group,
    )


def _split(ctx: BuildContext, order: Tensor, *widths: int) -> list[Tensor]:
    return [each.to(ctx.device, torch.int32) for each in order.split(widths)]


def _local_heads(ctx: BuildContext, delta: bool, fields: tuple[str, ...]) -> LocalHeads:
    heads, groups, key_dim, value_dim, taps = fields
    sizes = Sizes(delta, *map(ctx.count, fields))
    keys_fit = sizes.key_dim.bit_count() == 1 and COLUMN_RUN <= sizes.key_dim <= _LARGEST_KEY
    for field, holds, rule in (
        (heads, sizes.heads % sizes.groups == 0, f"a multiple of its {groups}"),
        (key_dim, keys_fit, f"a power of two from {COLUMN_RUN} to {_LARGEST_KEY}"),
        (value_dim, sizes.value_dim % COLUMN_RUN == 0, f"a multiple of {COLUMN_RUN}"),
        (taps, sizes.taps > 1, "at least 2"),
    ):
        if not holds:
            raise StartupError(f"the config's {field} must be {rule}, not {ctx.count(field)}")
    own = ctx.ranks.heads(sizes.heads, "recurrent heads")
    return LocalHeads(sizes, own, ctx.ranks.heads(sizes.groups, "recurrent key heads", shareable=True))
