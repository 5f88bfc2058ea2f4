"""The interface of an attention back end. A worker chooses one at start-up, and all its layers use it."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from torch import Tensor

from ..kernels.mla_up import UpProjection
from ..kernels.operands import Batch, BatchShape, StateRows
from ..kernels.recurrent_operands import Recurrence
from ..kernels.sparse_ref import Sparsity


class AttentionBackend(ABC):
    """Plans each step on the host, then computes every kind of attention over the paged KV cache.

    The step's keys and values are in the pool before `attend` is called. `pool`, `layer` and `batch` are what
    `KV.operands` returns. The references in kernels/ document each operation.
    """

    device_types: tuple[str, ...]  # those that it runs on

    @abstractmethod
    def metadata_size(self, shape: BatchShape) -> int:
        """The int32 words that it needs in the step's one copy to the device. A larger shape never needs fewer."""

    @abstractmethod
    def prepare(self, starts: np.ndarray, sizes: np.ndarray, shape: BatchShape, words: np.ndarray) -> None:
        """Runs on the host before every forward pass and every graph replay, and fills `words`, which are zeros.

        starts, sizes: [rows], each real row's first position and its number of tokens, decode rows first. `shape`
        includes the padding. In a chained speculative step the device then lowers the positions by the number of
        rejected draft tokens, so `starts` is an upper bound there.
        """

    @abstractmethod
    def metadata(self, words: Tensor, shape: BatchShape) -> Any:
        """`Batch.metadata`, made of views of the device's copy of the words. A graph captures their addresses."""

    @abstractmethod
    def attend(
        self,
        queries: Tensor,
        pool: Tensor,
        layer: int,
        batch: Batch,
        scale: float | None,
        window: int,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Causal attention, over a sliding window unless that is 0. See attention_ref.py."""

    @abstractmethod
    def attend_mla(
        self,
        queries: Tensor,
        up: UpProjection,
        pool: Tensor,
        layer: int,
        batch: Batch,
        scale: float,
        chosen: Tensor | None,
    ) -> Tensor:
        """Multi-head latent attention. Returns contiguous [tokens, heads, value dim]. See mla_ref.py.

        queries: [tokens, heads, key dim + rope dim], strided. chosen: the positions from an indexer, if there is one.
        """

    @abstractmethod
    def attend_sparse(
        self,
        queries: Tensor,
        pool: Tensor,
        layer: int,
        batch: Batch,
        means: Tensor,
        sparsity: Sparsity,
        scale: float,
    ) -> Tensor:
        """Update the compressed keys in `means`, and attend to the blocks that they select. See sparse_ref.py."""

    @abstractmethod
    def attend_linear(
        self, projected: Tensor, layer: Recurrence, conv_state: StateRows, ssm_state: StateRows, batch: Batch
    ) -> Tensor:
        """The convolution and recurrence of Mamba2 or a gated delta net. See recurrent_ref.py."""
