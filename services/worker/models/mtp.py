"""A checkpoint's own multi-token prediction (MTP) head: one more decoder layer, trained with the model."""

import copy
from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
from torch import Tensor

from kvbaton.errors import StartupError

from ..kernels.operands import Batch
from ..layers.block import Layer
from ..layers.build_context import BuildContext
from .decoder import Decoder
from .draft import Draft


class MtpLayout(NamedTuple):
    """Where a family's checkpoints keep the head. A family that has one defines `mtp_layout(ctx)`."""

    prefix: str  # of the four modules
    token_norm: str
    state_norm: str
    projection: str  # of the two normed vectors, side by side
    output_norm: str
    load_layer: Callable[[BuildContext], Layer]


class Mtp(Draft):
    """It shares the target's embedding and LM head. For further draft tokens it reads its own output."""

    def __init__(self, layout: MtpLayout, target: Decoder) -> None:
        self.aux_layers, self._target = [0, target.depth], target
        # DP ranks draft in different steps, so each has all of the head's experts.
        ctx = self._ctx = copy.copy(target.ctx)
        ctx.ranks = ctx.ranks.without_dp()
        ctx.loader, ctx.linears = ctx.loader.for_own_draft(ctx.ranks), []
        names = [layout.prefix + each for each in (layout.token_norm, layout.state_norm, layout.output_norm)]
        self._sign = f"{layout.state_norm}.weight"
        if not ctx.ranks.last_stage:
            return
        self._token_norm, self._state_norm, self._output_norm = map(ctx.norm, names)
        self._projection = ctx.linear(layout.prefix, {layout.projection: ctx.hidden}, 2 * ctx.hidden)
        self._layer = layout.load_layer(ctx)
        self.keep_latest(ctx.kv_layout, ctx.hidden)

    def check_stored(self, names: Collection[str]) -> None:
        """Call this on a dry run's head, before any weight is read. Random weights have no names."""
        if names and not any(name.endswith(self._sign) for name in names):
            raise StartupError(
                "--speculate mtp needs the model's multi-token prediction head, which is not among its weights, "
                "as fine-tuning and quantization tools often drop it; --speculate ngram would work"
            )

    def embed(self, tokens: Tensor) -> Tensor:
        return self._target.embed(tokens)

    def embed_following(self, following: Tensor, aux_states: Tensor, batch: Batch) -> Tensor:
        """Within a row these are the target's own inputs, which for an image are not its tokens' embeddings."""
        embedded = aux_states[:, 0].roll(-1, 0)
        ends = torch.where(batch.row_sizes > 0, batch.last, batch.last[:1])
        embedded[ends] = self.embed(following.index_select(0, ends))
        return embedded

    def fuse(self, aux_states: Tensor) -> Tensor:
        return self._target.normed(aux_states[:, 1].contiguous())

    def forward(self, states: Tensor, embedded: Tensor, batch: Batch, *, every: bool = False) -> Tensor:
        norm = self._ctx.kernels.rms_norm
        x = self._projection(torch.cat([norm(embedded, self._token_norm), norm(states, self._state_norm)], 1))
        x = self._layer.forward(self._ctx, x, batch, batch.last if batch.has_prefill and not every else None)
        return norm(x, self._output_norm)

    def predict(self, outputs: Tensor) -> Tensor:
        return self._target.logits(outputs, normed=True).argmax(1).int()
