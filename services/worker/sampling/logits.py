"""The seam for logits processors: what one implements, and the logits that it works on."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from ..kernels.device import upload
from ..protocol.scheduler_output import Fault, LateMask, NewRequestData


class LogitsProcessor(Protocol):
    """Applies one sampling option to all rows of a step that use it."""

    reads_output: (
        bool  # if so, `SequenceView.output` is up to date in `apply`, at the cost of a wait for the device
    )

    def add_request(self, request: NewRequestData) -> Any:
        """The state to keep for a request, or None if it does not use the option.

        It is called again after a preemption or on another worker, so it must rebuild all from the request.
        """

    def apply(self, logits: "Logits", rows: list[tuple[int, "SequenceView", Any]]) -> None:
        """Each of `rows` is a row of the logits, its sequence, and the state from `add_request`."""


@dataclass(eq=False, slots=True)
class SequenceView:
    """A sequence as logits processors see it."""

    states: dict[LogitsProcessor, Any]
    stop_token_ids: frozenset[int]
    output: list[int]
    fault: Fault | LateMask | None = None

    def end(self, fault: Fault | LateMask | None = None) -> None:
        """Apply no more processors. A fault is reported with every step that samples for the sequence."""
        self.states, self.fault = {}, fault


def token_mask(allowed: np.ndarray) -> np.ndarray:
    """allowed: [vocabulary], bool. Returns a bit for each token, as [words] of int32."""
    return np.packbits(np.pad(allowed, (0, -len(allowed) % 32)), bitorder="little").view(np.int32)


@cache
def full_mask(vocabulary: int) -> np.ndarray:
    return token_mask(np.ones(vocabulary, bool))


class Logits:
    """A step's logits, [rows, vocabulary]. Processors change their values, or narrow each row's token mask.

    The masks are combined on the host and applied once, after all processors. So no change of a value can bring a
    masked token back, and a row with no token left is seen before it is sampled.
    """

    def __init__(self, values: Tensor, is_copy: bool, most_masks: int) -> None:
        self._values, self._is_copy, self._most_masks = values, is_copy, most_masks
        self._masks: Tensor | None = None  # [most_masks, words], int32, on the host
        self._allocated = 0
        self._mask_index: dict[int, int] = {}  # by row

    def writable(self) -> Tensor:
        """The values as float32, to change in place. Logprobs are taken from the unchanged ones."""
        if not self._is_copy:
            self._values, self._is_copy = self._values.to(torch.float32, copy=True), True
        return self._values

    def blank_masks(self, rows: list[int], words: int) -> Tensor:
        """Uninitialised masks for rows that have none yet, [len(rows), words], to be filled in one call.

        A tokenizer may have more tokens than the model, so the first caller may ask for wider masks than the logits.
        """
        if self._masks is None:
            self._masks = torch.empty(
                self._most_masks, words, dtype=torch.int32, pin_memory=self._values.is_cuda
            )
        first, self._allocated = self._allocated, self._allocated + len(rows)
        self._mask_index |= {row: index for index, row in enumerate(rows, first)}
        return self._masks[first : self._allocated]

    def drop_mask(self, row: int) -> None:
        del self._mask_index[row]

    def mask_of(self, row: int) -> np.ndarray:
        """The row's mask of the model's tokens, [words] of int32, to clear bits in. At first it allows every token."""
        every_token = full_mask(self._values.shape[1])
        words = len(every_token)
        if row not in self._mask_index:
            self.blank_masks([row], words).numpy()[0, :words] = every_token
        assert self._masks is not None
        mask = self._masks.numpy()[self._mask_index[row], :words]
        mask[-1] &= every_token[-1]
        return mask

    def masked(self, kernel: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Tensor:
        if self._masks is None:
            return self._values
        device, which = self._values.device, np.full(len(self._values), -1, np.int32)
        which[list(self._mask_index)] = list(self._mask_index.values())
        masks = self._masks[: self._allocated].to(device, non_blocking=True)
        return kernel(self._values, masks, upload(which, device))
