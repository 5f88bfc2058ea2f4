"""Per-layer embeddings, as in Gemma 4 E2B and E4B: each layer gates a small vector of the token into its state."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.operands import Batch
from .build_context import BuildContext
from .embedding import VocabParallelEmbedding


class PerLayerEmbedding:
    """The table is sharded over the TP ranks. The projections are small, and every rank has them."""

    def __init__(self, ctx: BuildContext) -> None:
        self._kernels, self._hidden = ctx.kernels, ctx.hidden
        ctx.require("vocab_size_per_layer_input", ctx.count("vocab_size"))
        self._width = width = ctx.count("hidden_size_per_layer_input")
        all_layers = ctx.count("num_hidden_layers") * width
        self._multiplier = torch.tensor(width**0.5, dtype=ctx.loader.params.dtype).item()
        self._vocabulary = VocabParallelEmbedding(ctx, all_layers)
        self._table = self._vocabulary.load(f"{ctx.root}embed_tokens_per_layer.weight")
        self._projection = ctx.linear(ctx.root, {"per_layer_model_projection": all_layers}, ctx.hidden)
        ctx.linears.remove(self._projection)  # adapters change only what is within a layer
        self._norm = ctx.norm(f"{ctx.root}per_layer_projection_norm", width)
        self._layers = [
            (
                ctx.linear(name, {"per_layer_input_gate": width}, ctx.hidden),
                ctx.linear(name, {"per_layer_projection": ctx.hidden}, width),
                ctx.norm(f"{name}post_per_layer_input_norm"),
            )
            for _, name in ctx.layers()
        ]

    def begin(self, x: Tensor, batch: Batch) -> None:
        """Compute the step's vectors for all layers, from its tokens and from x, the input of the first layer."""
        vectors = self._vocabulary.look_up(self._table, batch.tokens).mul_(self._multiplier)
        projected = self._projection(x).mul_(self._hidden**-0.5)
        self._kernels.add_norm(vectors.view(-1, self._width), projected.view(-1, self._width), self._norm)
        batch.shared(_vectors)[:] = vectors.mul_(0.5**0.5).split(self._width, 1)

    def add(self, layer: int, x: Tensor, batch: Batch, kept: Tensor | None) -> None:
        (gate, projection, norm), vectors = self._layers[layer], batch.shared(_vectors)[layer]
        gated = F.gelu(gate(x, batch.lora), approximate="tanh").mul_(
            vectors if kept is None else vectors[kept]
        )
        self._kernels.add_norm(x, projection(gated, batch.lora), norm)


def _vectors(_: Batch) -> list[Tensor]:
    """Each layer's [tokens, width]. They stay with the batch, since other steps may run between two layers."""
    return []
