"""Buffers through which a CUDA graph with prefill rows takes the features of images."""

import torch
from torch import Tensor

from ..models.decoder import DeepStack


class GraphInputs:
    """Beside streams a prompt comes in small steps, which without a graph would take several times as long."""

    def __init__(
        self, tokens: int, deepstack: int, hidden: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._features = torch.zeros(1 + deepstack, tokens, hidden, dtype=dtype, device=device)
        self._replaced = torch.zeros(tokens, 1, dtype=torch.bool, device=device)
        self.embeddings, self._in_use = self._features[0], False

    def fill(self, targets: list[slice], deepstack: list[DeepStack]) -> None:
        """`embeddings` has been written at these tokens."""
        self._in_use = True
        for target in targets:
            self._replaced[target].fill_(True)
        for target, features in deepstack:
            self._features[1:, target] = features.transpose(0, 1)

    def clear(self) -> None:
        if self._in_use:
            self._in_use = False
            self._replaced.zero_()
            self._features[1:].zero_()

    def apply(self, x: Tensor) -> list[DeepStack]:
        """What the graph does with them. x: [tokens, hidden], the step's inputs."""
        tokens = slice(len(x))
        torch.where(self._replaced[tokens], self.embeddings[tokens], x, out=x)
        return [DeepStack(tokens, self._features[1:, tokens].transpose(0, 1))]
