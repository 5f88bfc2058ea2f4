"""One decoder for every family: embeddings, the family's layers, and the head."""

from typing import NamedTuple, Protocol

from torch import Tensor

from ..kernels.operands import Batch, Groups, Linear, Lora
from ..layers.attention import Attention
from ..layers.block import Layer
from ..layers.build_context import BuildContext
from ..layers.embedding import VocabParallelEmbedding
from ..layers.mlp import GatedMlp
from ..model_loader.config import Adaptable
from .eagle import Eagle


class Model(Protocol):
    """What the runner needs of a decoder, which has claimed its room from `loader.storage` while loading."""

    capturable: bool  # whether `embed` and `forward` may run in a CUDA graph

    def embed(self, tokens: Tensor) -> Tensor:
        """tokens: [tokens], int32. Returns [tokens, hidden]."""

    def forward(self, x: Tensor, batch: Batch, *, every: bool = False) -> Tensor:
        """Store what the layers keep of inputs x [tokens, hidden]. This may overwrite x.

        Returns each row's last state, [rows, hidden], or with `every` all states, [tokens, hidden].
        """

    def normed(self, states: Tensor) -> Tensor:
        """What `transformers` calls the last hidden state."""

    def logits(self, states: Tensor) -> Tensor:
        """states: [rows, hidden], as `forward` gave them. Returns contiguous [rows, vocabulary]."""


class Multipliers(NamedTuple):
    embedding: float = 1.0  # of tokens' embeddings
    inputs: float = 1.0  # of those, and of embeddings that a request gives
    logits: float = 1.0


_PLAIN = Multipliers()


class Adapting(NamedTuple):
    loras: list[list[Lora]]  # for each of this rank's layers, one for each of the adaptable products
    groups: Groups


class Decoder:
    """A rank's layers. Only the first stage can `embed`, and only the last has `normed` and `logits`."""

    capturable = True

    def __init__(self, parts: BuildContext, layers: list[Layer], multipliers: Multipliers = _PLAIN) -> None:
        self.parts, self.layers, self.hidden = parts, layers, parts.hidden
        self.depth = parts.count("num_hidden_layers")
        self.own_layers = parts.ranks.layers(self.depth)
        self.draft: Eagle | None = None
        self._kernels, self._ranks, self._multipliers = parts.kernels, parts.ranks, multipliers
        self._vocabulary, last = VocabParallelEmbedding(parts), parts.ranks.last_stage
        embedding = f"{parts.root}embed_tokens.weight"
        head = (
            "language_model.lm_head.weight" if parts.root.startswith("language_model.") else "lm_head.weight"
        )
        tied = parts.whole.tie_word_embeddings and parts.loader.tie(head, embedding)
        if parts.ranks.first_stage or (last and (tied or parts.checkpoint.draft)):
            self._embedding = self._vocabulary.load(embedding)
        if last:
            self._norm = parts.norm(f"{parts.root}norm")
        if last and (tied or parts.checkpoint.generates):
            self._head = Linear(self._embedding if tied else self._vocabulary.load(head), None)
            parts.loader.store.matrices.append(self._head.weight)

    def embed(self, tokens: Tensor) -> Tensor:
        return _times(self._vocabulary.look_up(self._embedding, tokens), self._multipliers.embedding)

    def forward(
        self,
        x: Tensor,
        batch: Batch,
        *,
        every: bool = False,
        layers: range | None = None,
        adapting: Adapting | None = None,
        tapped: Tensor | None = None,
    ) -> Tensor:
        """As in `Model`. Where `layers`, by default this rank's, stop short of the last, all states come back.

        tapped: [tokens, taps, hidden], which gets the inputs of the layers that the draft reads.
        """
        layers = layers or self.own_layers
        narrows = layers.stop == self.depth and len(batch.tiles) > 0 and not every
        # The last layer's other tokens have left their KV, and are needed no more. Replicas must keep as many.
        early = narrows and not adapting and self._ranks.sizes.dp == 1
        if layers.start == 0:
            x = _times(x, self._multipliers.inputs)
        for index in layers:
            if self.draft and tapped is not None:
                for at in (at for at, tap in enumerate(self.draft.taps) if tap == index):
                    tapped[:, at] = x
            layer = self.layers[own := index - self.own_layers.start]
            if adapting:
                self._add_adapted(layer, x, batch, adapting.loras[own], adapting.groups)
                continue
            found = layer.mixer.mix(x, layer.mixer_branch.before, batch)
            if early and index == self.depth - 1:
                x, found = x.index_select(0, batch.last), found.index_select(0, batch.last)
            layer.mixer_branch.join(self._kernels, self._ranks, x, found, layer.mixer.out)
            layer.feed.add(x, layer.feed_branch)
        return x.index_select(0, batch.last) if narrows and not early else x

    def normed(self, states: Tensor) -> Tensor:
        return self._kernels.rms_norm(states, self._norm)

    def logits(self, states: Tensor) -> Tensor:
        own = self._kernels.norm_linear(states, self._norm, self._head)
        return _times(self._vocabulary.join(own), self._multipliers.logits)

    def adaptable(self) -> Adaptable | None:
        """None unless every layer is Llama's, which is all that `_add_adapted` knows."""
        products = []
        for first, mixer, second, feed in self.layers:
            if not (
                isinstance(mixer, Attention) and isinstance(feed, GatedMlp) and feed.activation == "silu"
            ):
                return None
            if any(branch.after or branch.scale != 1 for branch in (first, second)):
                return None
            products.append(mixer.products + feed.products)
        alike = all(each == products[0] for each in products) and self._multipliers.inputs == 1
        return Adaptable(self.depth, products[0], self.own_layers) if alike else None

    def _add_adapted(self, layer: Layer, x: Tensor, batch: Batch, loras: list[Lora], groups: Groups) -> None:
        (first, mixer, second, feed), (of_qkv, of_out, of_gate_up, of_down) = layer, loras
        assert isinstance(mixer, Attention) and isinstance(feed, GatedMlp)
        kernels, ranks = self._kernels, self._ranks

        def join(inner: Tensor, last: Linear, lora: Lora) -> None:
            ranks.count_once(x)
            kernels.add_linear(x, inner, last)
            kernels.adapt(x, inner, lora, groups)
            ranks.sum(x)

        normed = kernels.rms_norm(x, first.before)
        qkv = kernels.product(normed, mixer.qkv)
        kernels.adapt(qkv, normed, of_qkv, groups)
        join(mixer.mix_projected(qkv, batch), mixer.out, of_out)
        normed = kernels.rms_norm(x, second.before)
        gated = kernels.adapt_and_gate(kernels.product(normed, feed.gate_up), normed, of_gate_up, groups)
        join(gated, feed.down, of_down)


def _times(x: Tensor, multiplier: float) -> Tensor:
    return x if multiplier == 1 else x.mul_(multiplier)
