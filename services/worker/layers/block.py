"""A decoder layer: an attention block and an MLP block, each with a residual connection."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from ..kernels.lora_operands import LoraBatch
from ..kernels.operands import Batch, Epilogue, Norm
from .build_context import BuildContext
from .linear import Linear


class Residual(NamedTuple):
    """The norms and the scale around a block: x += scale * after(block(before(x)))."""

    before: Norm
    scale: float = 1.0
    after: Norm | None = None

    def add(self, ctx: BuildContext, x: Tensor, inner: Tensor, last: Linear, lora: LoraBatch | None) -> None:
        """Apply a block's last, row-parallel projection to `inner`, all-reduce it, and add it to x."""
        ranks = ctx.ranks
        if self.after:
            ctx.kernels.add_norm(x, ranks.all_reduce_tp(last(inner, lora)), self.after, self.scale)
        else:
            ranks.zero_except_on_first(x)
            last(inner, lora, None, Epilogue(None, float(self.scale)), x)
            ranks.all_reduce_tp(x)


class AttentionBlock(Protocol):
    """Lets a token see those before it: attention, MLA, Mamba or linear attention."""

    out: Linear

    def forward(self, x: Tensor, norm: Norm, batch: Batch) -> Tensor:
        """Returns the contiguous input of `out`. x [tokens, hidden] is not normed yet, and must not change."""


class MlpBlock(Protocol):
    """An MLP or a mixture of experts. In the last layer it may get only the last token of each row."""

    def add(self, x: Tensor, residual: Residual, lora: LoraBatch | None) -> None:
        """Add the block's output to x [tokens, hidden]."""


@dataclass
class Layer:
    """One decoder layer. In some families it has only one of the two blocks."""

    attention_residual: Residual
    attention: AttentionBlock | None
    mlp_residual: Residual
    mlp: MlpBlock | None

    def forward(
        self, ctx: BuildContext, x: Tensor, batch: Batch, kept: Tensor | None, attended: Tensor | None = None
    ) -> Tensor:
        """In place, or once the KV is stored, on a copy of only the tokens that are `kept`.

        attended: what `attention.forward` would return, if the caller has computed it.
        """
        if self.attention and attended is None:
            attended = self.attention.forward(x, self.attention_residual.before, batch)
        x = x if kept is None else x.index_select(0, kept)
        if self.attention and attended is not None:
            attended = attended if kept is None else attended.index_select(0, kept)
            self.attention_residual.add(ctx, x, attended, self.attention.out, batch.lora)
        if self.mlp:
            self.mlp.add(x, self.mlp_residual, batch.lora)
        return x


def pre_norm_layer(
    ctx: BuildContext, name: str, attention: AttentionBlock, mlp: MlpBlock, scale: float = 1.0
) -> Layer:
    """A layer with a norm before each block, under Llama's names."""
    first, second = (ctx.norm(name + each) for each in ("input_layernorm", "post_attention_layernorm"))
    return Layer(Residual(first, scale), attention, Residual(second, scale), mlp)
