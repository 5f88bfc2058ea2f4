"""Attention over the paged KV cache: full, or within a sliding window."""

from itertools import islice

import torch
from torch import Tensor

from kvbaton.errors import StartupError

from ..distributed.partition import scaled
from ..distributed.weight_shard import WeightShard
from ..kernels.fp8_ref import FP8
from ..kernels.operands import Batch, Norm, Rope
from ..kvcache.layout import KV
from ..quantization.kv_scales import kv_scales
from .build_context import BuildContext


class Attention:
    """Multi-head or grouped-query attention, with the heads sharded over the TP ranks."""

    def __init__(
        self,
        ctx: BuildContext,
        name: str,
        rotations: Tensor | None,
        *,
        qkv_bias: bool = False,
        out_bias: bool = False,
        qk_norm: bool = False,
        gated: bool = False,
        scale: float | None = None,
        window: int = 0,
        inputs: int | None = None,
        whole_groups: bool = False,
        label: str = "",
        module: str = "self_attn",
        fused: str | None = None,
        sinks: bool = False,
        kv_shape: tuple[int, int] | None = None,
        keys_as_values: bool = False,
        shared: KV | None = None,
    ) -> None:
        """`name` is the layer's. `rotations` may cover only the start of a head; None is no rope.

        gated: `q_proj` gives each head's query and then its gate, whose sigmoid multiplies the output.
        whole_groups: TP ranks that replicate a KV head each attend with all of its query heads, then keep their own.
        label: a prefix for its KV cache's name, so that a draft's layer differs from the target's.
        module: the block's name within the layer. fused: one matrix that holds the three projections.
        sinks: each head has a learned score that takes a share of the softmax.
        kv_shape: this layer's KV heads and head size, where layers differ. keys_as_values: there is no `v_proj`.
        shared: the cache of an earlier layer, which this one reads in place of its own.
        """
        heads = ctx.count("num_attention_heads")
        kv_heads, self.dim = kv_shape or (ctx.count("num_key_value_heads"), ctx.head_dim())
        if heads % kv_heads:
            raise StartupError(
                f"the config's {heads} attention heads are no multiple of its {kv_heads} KV heads"
            )
        own = ctx.ranks.heads(heads, "attention heads")
        self.own_kv = ctx.ranks.heads(kv_heads, "KV heads", shareable=True)
        query_heads = scaled(self.own_kv, heads // kv_heads) if whole_groups else own
        self.heads, self.kv_heads = len(query_heads), len(self.own_kv)
        self.kernels, self.backend = ctx.kernels, ctx.attention
        self.scale = self.dim**-0.5 if scale is None else float(scale)
        block, projections = f"{name}{module}.", 0 if shared else 2 - keys_as_values
        query_norm = ctx.norm(f"{block}q_norm", self.dim) if qk_norm else None
        key_norm = ctx.norm(f"{block}k_norm", self.dim) if qk_norm and not shared else query_norm
        self.rope = Rope(
            rotations, query_norm, key_norm, gated, ctx.mrope_axes(rotations), projections=projections
        )
        own_sinks = WeightShard((heads,), 0, (query_heads,))
        self._sinks = ctx.loader.shard(f"{block}sinks", own_sinks, torch.float32) if sinks else None
        queries, keys = heads * self.dim, kv_heads * self.dim
        qkv = {"q_proj": queries * (1 + gated), "k_proj": keys, "v_proj": keys}
        runs = scaled(query_heads, self.dim * (1 + gated)), *[scaled(self.own_kv, self.dim)] * 2
        rows: dict[str, tuple[range, ...]] = {part: (run,) for part, run in zip(qkv, runs, strict=True)}
        if fused:
            starts = 0, qkv["q_proj"], qkv["q_proj"] + keys
            rows = {fused: tuple(scaled(run, 1, start) for run, start in zip(runs, starts, strict=True))}
            qkv = {fused: sum(qkv.values())}
        qkv = dict(islice(qkv.items(), 1 + projections))
        self.qkv = ctx.linear(block, qkv, inputs or ctx.hidden, qkv_bias, rows)
        self.out = ctx.linear(block, {"o_proj": ctx.hidden}, queries, out_bias, columns=scaled(own, self.dim))
        self._kept = None if query_heads == own else scaled(own, self.dim, -query_heads.start * self.dim)
        covers = window >= ctx.checkpoint.context_length
        self.kv = shared or ctx.kv_layout.kv(
            label + name, self.own_kv, self.dim, window=0 if covers else window
        )
        if self.kv.dtype == FP8 and not shared:
            self.kv.scales = kv_scales(ctx.loader.stored_tensors, block)
            self.rope = self.rope._replace(kv_scales=self.kv.scales)

    def forward(self, x: Tensor, norm: Norm, batch: Batch) -> Tensor:
        return self.forward_projected(self.qkv(x, batch.lora, norm), batch)

    def forward_projected(self, qkv: Tensor, batch: Batch) -> Tensor:
        out = self.attend(self.kernels.rotate_and_store(qkv, self.rope, *self.kv.operands(batch)), batch)
        if self.rope.gated:
            gates = qkv.view(len(qkv), -1, self.dim)[:, 1 : 2 * self.heads : 2]
            out.view(gates.shape).mul_(gates.sigmoid())
        return out[:, self._kept.start : self._kept.stop].contiguous() if self._kept else out

    def attend(self, queries: Tensor, batch: Batch) -> Tensor:
        """queries: [tokens, heads, dim], strided. The step's KV is stored. Returns [tokens, heads * dim]."""
        kv, (of_keys, of_values) = self.kv, self.kv.scales
        out = self.backend.attend(queries, *kv.operands(batch), self.scale * of_keys, kv.window, self._sinks)
        return out if of_values == 1 else out.mul_(of_values)
