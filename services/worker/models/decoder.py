"""One decoder for every family: embeddings, the family's layers, and the head."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from kvbaton.checkpoint.weight_names import head_of

from ..kernels.operands import Batch
from ..layers.block import Layer
from ..layers.build_context import BuildContext
from ..layers.embedding import VocabParallelEmbedding
from .draft import Draft


class Model(Protocol):
    """What the runner needs of a decoder, whose layers have added their specs to `loader.kv_layout`."""

    capturable: bool  # whether `embed` and `forward` may run in a CUDA graph

    def embed(self, tokens: Tensor) -> Tensor:
        """tokens: [tokens], int32. Returns [tokens, hidden]."""

    def forward(self, x: Tensor, batch: Batch, *, every: bool = False) -> Tensor:
        """Run the layers on x [tokens, hidden], and store their KV. This may overwrite x.

        Returns each row's last state, [rows, hidden], or with `every` all states, [tokens, hidden].
        """

    def normed(self, states: Tensor) -> Tensor:
        """What `transformers` calls the last hidden state."""

    def logits(self, states: Tensor) -> Tensor:
        """states: [rows, hidden], as `forward` gave them. Returns contiguous [rows, vocabulary]."""


class Multipliers(NamedTuple):
    """The constant factors that some families put on embeddings and logits."""

    embedding: float = 1.0  # of tokens' embeddings
    inputs: float = 1.0  # of those, and of embeddings that a request gives
    logits: float = 1.0
    logit_cap: float | None = None  # the bound that a tanh first gives the logits


class DeepStack(NamedTuple):
    """An image's features that are added to the outputs of the first layers."""

    tokens: slice  # of the step
    features: Tensor  # [tokens, layers, hidden]


_PLAIN = Multipliers()


class Decoder:
    """A rank's layers. Only the first stage can `embed`, and only the last has `normed` and `logits`."""

    capturable = True

    def __init__(
        self,
        ctx: BuildContext,
        layers: list[Layer],
        multipliers: Multipliers = _PLAIN,
        *,
        embedding: str = "embed_tokens",
        norm: str = "norm",
    ) -> None:
        """`embedding` and `norm` name those modules."""
        self.ctx, self.layers, self.hidden = ctx, layers, ctx.hidden
        self.depth = ctx.count("num_hidden_layers")
        self.own_layers = ctx.ranks.layers(self.depth)
        self.draft: Draft | None = None
        self._kernels, self._ranks, self._multipliers = ctx.kernels, ctx.ranks, multipliers
        self._vocabulary, last = VocabParallelEmbedding(ctx), ctx.ranks.last_stage
        embedding = f"{ctx.root}{embedding}.weight"
        head = f"{head_of(ctx.root)}.weight"
        tied = ctx.whole.tie_word_embeddings and ctx.loader.tie(head, embedding)
        if ctx.ranks.first_stage or (last and (tied or ctx.checkpoint.draft)):
            self._embedding = self._vocabulary.load(embedding)
        if last:
            self._norm = ctx.norm(ctx.root + norm)
        if last and (tied or ctx.checkpoint.generates):
            self._head = self._vocabulary.head(head, self._embedding if tied else None)

    def embed(self, tokens: Tensor) -> Tensor:
        return _times(self._vocabulary.look_up(self._embedding, tokens), self._multipliers.embedding)

    def forward(
        self,
        x: Tensor,
        batch: Batch,
        *,
        every: bool = False,
        layers: range | None = None,
        aux_states: Tensor | None = None,
        deepstack: Sequence[DeepStack] = (),
    ) -> Tensor:
        """As in `Model`, for `layers`, by default this rank's. If they stop before the last, all states come back.

        aux_states: [tokens, aux layers, hidden], which gets the inputs of the layers that the draft reads.
        """
        layers, lora = layers or self.own_layers, batch.lora
        last_only = layers.stop == self.depth and batch.has_prefill and not every
        # Once the last layer has stored its KV, only each row's last token is needed. But a LoRA batch indexes all
        # tokens, DP ranks must keep equally many, and a draft may read them all.
        aux_layers = self.draft.aux_layers if self.draft and aux_states is not None else []
        drop_early = last_only and not lora and self._ranks.sizes.dp == 1 and self.depth not in aux_layers

        def show_draft(index: int) -> None:
            for at, aux in enumerate(aux_layers):
                if aux == index and aux_states is not None:
                    aux_states[:, at] = x

        if layers.start == 0:
            x = _times(x, self._multipliers.inputs)
        for index in layers:
            show_draft(index)
            layer = self.layers[index - self.own_layers.start]
            kept = batch.last if drop_early and index == self.depth - 1 else None
            x = layer.forward(self.ctx, x, batch, kept)
            for tokens, features in deepstack:
                if index < features.shape[1]:
                    x[tokens] += features[:, index]
        if layers.stop == self.depth:
            show_draft(self.depth)
        return x.index_select(0, batch.last) if last_only and not drop_early else x

    def normed(self, states: Tensor) -> Tensor:
        return self._kernels.rms_norm(states, self._norm)

    def logits(self, states: Tensor, *, normed: bool = False) -> Tensor:
        own = self._head(states, None, None if normed else self._norm)
        if cap := self._multipliers.logit_cap:
            own.div_(cap).tanh_().mul_(cap)
        return _times(self._vocabulary.gather(own), self._multipliers.logits)


def _times(x: Tensor, multiplier: float) -> Tensor:
    return x if multiplier == 1 else x.mul_(multiplier)
