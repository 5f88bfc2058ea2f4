"""MiniMax-M2: experts chosen by sigmoids, and one norm over all heads' queries and one over their keys."""

import torch
from torch import Tensor

from kvbaton.checkpoint.checkpoint import Checkpoint

from ...distributed.partition import scaled
from ...distributed.weight_shard import WeightShard
from ...kernels.experts_ref import Routing
from ...kernels.operands import Batch
from ...layers.attention import Attention
from ...layers.block import pre_norm_layer
from ...layers.build_context import BuildContext
from ...layers.moe import MoE, stored_block
from ...model_loader.sharded_loader import Loader
from ..decoder import Decoder


class _JointlyNormedAttention(Attention):
    def __init__(self, ctx: BuildContext, name: str, rotations: Tensor) -> None:
        super().__init__(ctx, name, rotations)
        self._ranks, self._eps, self._gains = ctx.ranks, float(ctx.config.rms_norm_eps), []
        for part, field in (("q", "num_attention_heads"), ("k", "num_key_value_heads")):
            own = ctx.ranks.heads(ctx.count(field), "heads", shareable=True)
            shard = WeightShard((ctx.count(field) * self.dim,), 0, (scaled(own, self.dim),))
            self._gains.append(ctx.loader.shard(f"{name}self_attn.{part}_norm.weight", shard))
        # Every head is on equally many TP ranks, so the mean of the ranks' means is the whole one.
        self._counts = torch.tensor(
            [[len(each) * ctx.ranks.sizes.tp] for each in self._gains], device=ctx.device
        )

    def forward_projected(self, qkv: Tensor, batch: Batch) -> Tensor:
        widths = list(map(len, self._gains))
        parts = qkv[:, : sum(widths)].split(widths, 1)
        lengths = torch.stack([torch.linalg.vector_norm(each, dim=1, dtype=torch.float32) for each in parts])
        scales = self._ranks.all_reduce_tp(lengths.square_()).div_(self._counts).add_(self._eps).rsqrt_()
        for part, scale, gain in zip(parts, scales, self._gains, strict=True):
            part.mul_(scale[:, None]).mul_(gain)
        return super().forward_projected(qkv, batch)


def load(checkpoint: Checkpoint, loader: Loader) -> Decoder:
    ctx = BuildContext(checkpoint, loader)
    ctx.require("scoring_func", "sigmoid", None)
    ctx.require("qk_norm_type", "per_layer", None)
    ctx.require("use_qk_norm", True, None)
    ctx.require("use_routing_bias", True, None)
    ctx.require("shared_intermediate_size", 0, None)
    ctx.require("sliding_window", None)
    rope = ctx.config.rope_parameters
    if getattr(ctx.config, "rotary_dim", None):  # the publisher's field, which `transformers` does not read
        rope = rope | {"partial_rotary_factor": ctx.count("rotary_dim") / ctx.head_dim()}
    count, layers = ctx.count("num_local_experts"), []
    for _, name in ctx.layers():
        attention = _JointlyNormedAttention(ctx, name, ctx.rotations(rope=rope, partial=True))
        block = stored_block(ctx, name)
        bias = loader.tensor(f"{block}e_score_correction_bias", count, dtype=torch.float32)
        routing = Routing(ctx.count("num_experts_per_tok"), True, bias=bias)
        experts = MoE(ctx, block, count, ctx.count("intermediate_size"), routing)
        layers.append(pre_norm_layer(ctx, name, attention, experts))
    return Decoder(ctx, layers)
