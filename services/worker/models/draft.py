"""What the proposer needs of a draft model, which is an EAGLE-3 draft or a checkpoint's own MTP head."""

from abc import ABC, abstractmethod

from torch import Tensor

from ..kernels.operands import Batch
from ..kvcache.layout import KVLayout, LayerSpec


class Draft(ABC):
    """Predicts the token after next. Position i of its KV comes from the target's states at i and from token i + 1.

    Only the last pipeline stage has its weights.
    """

    # The target's layers whose inputs it reads. The number of layers stands for the last one's output.
    aux_layers: list[int]
    latest: LayerSpec

    def keep_latest(self, kv_layout: KVLayout, width: int) -> None:
        """Each page holds the output for its latest token, so a KV transfer brings all that drafting needs."""
        self.latest = kv_layout.per_page("draft.latest", range(1), width)

    @abstractmethod
    def embed(self, tokens: Tensor) -> Tensor:
        """tokens: [tokens], int32. Returns [tokens, hidden]."""

    def embed_following(self, following: Tensor, aux_states: Tensor, batch: Batch) -> Tensor:
        """As `embed`, for the token after each one of a step with prefill rows."""
        return self.embed(following)

    @abstractmethod
    def fuse(self, aux_states: Tensor) -> Tensor:
        """aux_states: [tokens, aux layers, the target's hidden]. Returns [tokens, hidden]."""

    @abstractmethod
    def forward(self, states: Tensor, embedded: Tensor, batch: Batch, *, every: bool = False) -> Tensor:
        """Store the KV of each token, and return each row's last output, or `every` one.

        states: what `fuse` or this gave. It may be overwritten. embedded: of the tokens that follow.
        """

    @abstractmethod
    def predict(self, outputs: Tensor) -> Tensor:
        """The likeliest token of the target's vocabulary for each, int32. Outputs may be stale bytes."""
