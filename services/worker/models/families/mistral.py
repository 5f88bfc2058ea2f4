"""Mistral, Mixtral, which has experts, and Ministral 3, whose queries grow beyond the trained length."""

import torch
from torch import Tensor

from kvbaton.checkpoint.checkpoint import Checkpoint

from ...kernels.experts_ref import Routing
from ...kernels.operands import Batch
from ...layers.attention import Attention
from ...layers.block import MlpBlock, pre_norm_layer
from ...layers.build_context import BuildContext
from ...layers.mlp import GatedMlp
from ...layers.moe import MoE, stored_block
from ...model_loader.sharded_loader import Loader
from ..decoder import Decoder


class _GrowingAttention(Attention):
    """Llama 4's scaling: queries are multiplied by 1 + beta * log(1 + position // the trained length)."""

    def __init__(self, ctx: BuildContext, name: str, rotations: Tensor, *, window: int) -> None:
        super().__init__(ctx, name, rotations, window=window)
        rope = ctx.config.rope_parameters
        self._growth = float(rope["llama_4_scaling_beta"]), int(rope["original_max_position_embeddings"])

    def attend(self, queries: Tensor, batch: Batch) -> Tensor:
        return super().attend(queries.mul_(batch.shared(_factors, *self._growth, queries.dtype)), batch)


def _factors(batch: Batch, beta: float, trained: int, dtype: torch.dtype) -> Tensor:
    return (1 + beta * (batch.positions // trained).log1p()).to(dtype)[:, None, None]


def load(checkpoint: Checkpoint, loader: Loader) -> Decoder:
    ctx = BuildContext(checkpoint, loader)
    grows = ctx.config.model_type == "ministral3" and ctx.config.rope_parameters.get("llama_4_scaling_beta")
    kind, windows = _GrowingAttention if grows else Attention, ctx.windows()
    layers = [
        pre_norm_layer(ctx, name, kind(ctx, name, ctx.rotations(), window=windows[index]), _mlp(ctx, name))
        for index, name in ctx.layers()
    ]
    return Decoder(ctx, layers)


def _mlp(ctx: BuildContext, name: str) -> MlpBlock:
    if ctx.config.model_type != "mixtral":
        return GatedMlp(ctx, name)
    count, routing = ctx.count("num_local_experts"), Routing(ctx.count("num_experts_per_tok"), True)
    return MoE(ctx, stored_block(ctx, name), count, ctx.count("intermediate_size"), routing)
