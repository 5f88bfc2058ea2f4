"""Replaces the embeddings of placeholder tokens with prompt embeddings or with the vision tower's output."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..kernels.device import upload
from ..models.decoder import DeepStack
from ..protocol.failures import log_failure
from ..protocol.scheduler_output import Fault, MultimodalInput, NewRequestData, Row, TowerStep
from .encoder_cache import EncoderCache
from .graph_inputs import GraphInputs


class Placeholder(NamedTuple):
    """The positions of a multimodal input that one step covers."""

    mm_input: MultimodalInput
    within: slice  # of the input
    target: slice  # of the step's tokens
    row: int


class MultimodalEmbeddings:
    """Keeps each request's multimodal inputs until prefill has passed them."""

    def __init__(self, cache: EncoderCache | None) -> None:
        self._cache = cache
        self.graph_inputs: GraphInputs | None = None
        self._pending: dict[int, list[MultimodalInput]] = {}  # by slot: those that no step has finished

    def add_request(self, new_request: NewRequestData) -> None:
        if new_request.extras.mm_inputs:
            self._pending[new_request.slot] = list(new_request.extras.mm_inputs)
        else:
            self._pending.pop(new_request.slot, None)

    def prepare_graphs(self, tokens: int, hidden: int, dtype: torch.dtype, device: torch.device) -> None:
        if self._cache:
            self.graph_inputs = GraphInputs(tokens, self._cache.deepstack, hidden, dtype, device)

    def run_tower(self, step: TowerStep) -> None:
        if self._cache:
            self._cache.run(step)

    def drop_features(self) -> None:
        if self._cache:
            self._cache.clear()

    def take(self, rows: list[Row]) -> list[Placeholder]:
        """The placeholders in these rows. Inputs that end within or before the rows are dropped."""
        placeholders, first = [], 0
        for row, (slot, start, size, _) in enumerate(rows if self._pending else ()):
            if waiting := self._pending.pop(slot, None):
                for each in waiting:
                    low, high = max(start, each.start), min(start + size, each.stop)
                    if low < high:
                        within = slice(low - each.start, high - each.start)
                        target = slice(first + low - start, first + high - start)
                        placeholders.append(Placeholder(each, within, target, row))
                if left := [each for each in waiting if each.stop > start + size]:
                    self._pending[slot] = left
            first += size
        return placeholders

    def merge(self, placeholders: list[Placeholder], x: Tensor) -> list[DeepStack]:
        """x: [tokens, hidden], the step's inputs. Returns what the decoder's first layers add."""
        images, deepstack = [], []
        for placeholder in placeholders:
            mm_input, within, target, _ = placeholder
            if mm_input.kind == "embeddings":
                vectors = np.frombuffer(mm_input.data, np.float32).reshape(-1, x.shape[1])
                x[target] = upload(vectors[within].copy(), x.device)
            else:
                images.append(placeholder)
        if images:
            assert self._cache
            found = self._cache.features([each.mm_input for each in images])
            for (_, within, target, _), features in zip(images, found, strict=True):
                x[target] = features[within, 0]
                if features.shape[1] > 1:
                    deepstack.append(DeepStack(target, features[within, 1:]))
        return deepstack

    def merge_or_fail(
        self, placeholders: list[Placeholder], x: Tensor, faults: list[Fault]
    ) -> list[DeepStack]:
        """As `merge`, but an error fails only the requests whose inputs cause it."""
        try:
            return self.merge(placeholders, x)
        except Exception as error:
            if len(placeholders) == 1:
                faults.append(
                    Fault(placeholders[0].row, "", log_failure("reading an image or embeddings", error))
                )
                return []
        return [part for each in placeholders for part in self.merge_or_fail([each], x, faults)]
