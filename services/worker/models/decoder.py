"""One decoder for every family: embeddings, the family's layers, and the head."""

from typing import NamedTuple, Protocol

from torch import Tensor

from ..kernels.operands import Batch, Groups, Linear, Lora
from .attention import Attention
from .config import Adaptable
from .layer import Layer
from .mlp import GatedMlp
from .parts import Parts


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


class Decoder:
    capturable = True

    def __init__(self, parts: Parts, layers: list[Layer], multipliers: Multipliers = _PLAIN) -> None:
        loader, vocabulary = parts.loader, parts.count("vocab_size")
        self.layers, self._kernels, self._multipliers = layers, parts.kernels, multipliers
        self._embedding = loader.tensor(f"{parts.root}embed_tokens.weight", vocabulary, parts.hidden)
        self._norm = parts.norm(f"{parts.root}norm")
        head = "language_model.lm_head" if parts.root.startswith("language_model.") else "lm_head"
        if parts.whole.tie_word_embeddings:
            loader.store.tied[f"{head}.weight"] = f"{parts.root}embed_tokens.weight"
            self._head = Linear(self._embedding, None)
        elif parts.checkpoint.generates:
            self._head = loader.linear("", {head: vocabulary}, parts.hidden)

    def embed(self, tokens: Tensor) -> Tensor:
        return _times(self._embedding.index_select(0, tokens), self._multipliers.embedding)

    def forward(self, x: Tensor, batch: Batch, *, every: bool = False) -> Tensor:
        x = _times(x, self._multipliers.inputs)
        for layer in self.layers:
            found = layer.mixer.mix(x, layer.mixer_branch.before, batch)
            if layer is self.layers[-1] and len(batch.tiles) and not every:  # the rest have left their KV
                x, found = x.index_select(0, batch.last), found.index_select(0, batch.last)
            layer.mixer_branch.join(self._kernels, x, found, layer.mixer.out)
            layer.feed.add(x, layer.feed_branch)
        return x

    def normed(self, states: Tensor) -> Tensor:
        return self._kernels.rms_norm(states, self._norm)

    def logits(self, states: Tensor) -> Tensor:
        return _times(self._kernels.norm_linear(states, self._norm, self._head), self._multipliers.logits)

    def adaptable(self) -> Adaptable | None:
        """None unless every layer is Llama's, which is all that `forward_adapted` knows."""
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
        return Adaptable(len(products), products[0]) if alike else None

    def forward_adapted(
        self, x: Tensor, batch: Batch, loras: list[list[Lora]], groups: Groups, *, every: bool
    ) -> Tensor:
        """`forward` with adapters. Each layer has one Lora for each of the adaptable products."""
        kernels = self._kernels
        for (first, mixer, second, feed), (of_qkv, of_out, of_gate_up, of_down) in zip(
            self.layers, loras, strict=True
        ):
            assert isinstance(mixer, Attention) and isinstance(feed, GatedMlp)
            normed = kernels.rms_norm(x, first.before)
            qkv = kernels.product(normed, mixer.qkv)
            kernels.adapt(qkv, normed, of_qkv, groups)
            found = mixer.mix_projected(qkv, batch)
            kernels.add_linear(x, found, mixer.out)
            kernels.adapt(x, found, of_out, groups)
            normed = kernels.rms_norm(x, second.before)
            gated = kernels.adapt_and_gate(kernels.product(normed, feed.gate_up), normed, of_gate_up, groups)
            kernels.add_linear(x, gated, feed.down)
            kernels.adapt(x, gated, of_down, groups)
        return x.index_select(0, batch.last) if len(batch.tiles) and not every else x


def _times(x: Tensor, multiplier: float) -> Tensor:
    return x if multiplier == 1 else x.mul_(multiplier)
