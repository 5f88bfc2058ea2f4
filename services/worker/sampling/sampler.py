"""The sampler: penalties, then logits processors, then temperature, top-k, top-p and min-p.

A token is drawn by Gumbel-max, with noise that depends only on the seed, the position and the token. So given the same
logits, a sequence continues the same on any worker.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..distributed.collectives import Ranks
from ..forward.input_batch import Rows
from ..kernels.device import staged, upload
from ..kernels.dispatch import kernels_for
from ..kernels.operands import IN_PROMPT, IS_STOP, ONE_OUTPUT, SAMPLING_ROW
from ..protocol.scheduler_output import REJECTED, Fault, LateMask, NewRequestData
from .pipeline import LogitsPipeline, Processed, faults_of, reading_output
from .thinking_budget import Decode

_LEAST, _MOST = 1e-30, 1e30  # keeps divisors, and their inverses, within float32


class SamplingMetadata(NamedTuple):
    """How each row of a step is sampled."""

    host: np.ndarray  # [rows] of SAMPLING_ROW
    device: Tensor  # the same bytes, as [rows, SAMPLING_WORDS] of int32


class Sampled(NamedTuple):
    """A step's tokens, still on the device."""

    tokens: Tensor  # [rows], int32
    faults: Sequence[Fault | LateMask] = ()
    processed: Processed = ()  # the rows whose logits processors have yet to see these tokens
    accepted: Tensor | None = None  # [rows], bool, after verification: False from a rejected draft token on

    def result(self) -> Tensor:
        return self.tokens if self.accepted is None else torch.where(self.accepted, self.tokens, REJECTED)


class Sampler:
    """Keeps each slot's sampling parameters and token counts, and runs only the kernels that a step needs."""

    def __init__(
        self,
        slots: int,
        vocabulary: int,
        device: torch.device,
        ranks: Ranks | None = None,
        decode: Decode | None = None,
    ) -> None:
        self.last_tokens = torch.zeros(slots, dtype=torch.int32, device=device)
        self.processors = LogitsPipeline(vocabulary, device, decode)
        self._ranks = ranks or Ranks()
        self._history = torch.empty(slots, vocabulary, dtype=torch.int32, device=device)
        self._kernels = kernels_for(device.type)
        self._options = np.zeros(slots, SAMPLING_ROW)
        self._options["top_p"] = 1
        self._seeds = np.zeros(slots, np.uint64)
        self._stops_from = np.zeros(slots, np.int64)  # the first position that may hold a stop token

    def add_request(self, request: NewRequestData) -> None:
        self.processors.add_request(request)
        slot, sampling, tokens, prompt_length, _ = request
        option = self._options[slot]
        option["slot"] = slot
        option["temperature"] = _bounded(sampling.temperature) if sampling.temperature else 0
        filters = sampling.temperature > 0  # no filter removes the greedy token
        option["top_k"] = sampling.top_k if filters and 0 < sampling.top_k < self._history.shape[1] else 0
        option["top_p"] = sampling.top_p if filters else 1
        option["min_p"] = sampling.min_p if filters and sampling.min_p > _LEAST else 0
        option["penalised"] = sampling.penalised
        option["repetition"] = _bounded(sampling.repetition_penalty)
        option["frequency"], option["presence"] = sampling.frequency_penalty, sampling.presence_penalty
        self._seeds[slot] = sampling.seed
        bans = sampling.stop_token_ids and prompt_length + sampling.min_tokens > len(tokens)
        self._stops_from[slot] = prompt_length + sampling.min_tokens if bans else 0
        if bans or option["penalised"]:
            self._rebuild_history(request)

    def metadata_of(self, rows: Rows) -> np.ndarray:
        """The host's half of a step's `SamplingMetadata`."""
        metadata = self._options.take(rows.slots)
        positions = rows.starts + rows.sizes
        if metadata["temperature"].any():
            metadata["key"] = self._noise_keys(rows.slots, positions)
        metadata["slot"] = rows.sampling_slots()
        metadata["bans_stops"] = positions < self._stops_from[rows.slots]
        metadata["penalised"] = (metadata["penalised"] | metadata["bans_stops"]) & rows.samples
        return metadata

    def shift_noise(self, rows: Rows, metadata: SamplingMetadata, lags: Tensor, most: int) -> None:
        """Give each row the noise of an earlier position. lags: [rows], on the device, each from 0 to `most`."""
        if metadata.host["temperature"].any():
            positions = (rows.starts + rows.sizes)[:, None] - np.arange(most + 1)
            keys = upload(self._noise_keys(rows.slots[:, None], positions).view(np.int32), lags.device)
            metadata.device[:, :2] = keys[torch.arange(len(lags), device=lags.device), lags]

    def depends_on_output(self, metadata: SamplingMetadata) -> bool:
        """Whether some row's distribution depends on its earlier tokens other than through the model."""
        host = metadata.host
        return bool(host["penalised"].any() or reading_output(self.processors.rows_of(host["slot"])))

    def sample(self, logits: Tensor, metadata: SamplingMetadata) -> Sampled:
        """logits: [rows, vocabulary], which are left unchanged."""
        sampled = self.sample_locally(logits, metadata)
        if sampled.processed:
            self.agree_on(sampled.tokens)
        return sampled

    def agree_on(self, tokens: Tensor) -> None:
        """Take the first TP rank's tokens. A plug-in's result, or whether a mask is late, can differ by rank."""
        self._ranks.broadcast_tp(tokens)
        self._ranks.broadcast_tp(self.last_tokens)

    def sample_locally(self, logits: Tensor, metadata: SamplingMetadata) -> Sampled:
        host, on_device = metadata
        if penalised := bool(host["penalised"].any()):
            logits = self._kernels.penalise(logits, on_device, self._history)
        if processed := self.processors.rows_of(host["slot"]):
            logits = self.processors.apply(processed, logits, is_copy=penalised)
        least = None
        if host["top_k"].any() or host["min_p"].any() or (host["top_p"] < 1).any():
            least = self._kernels.thresholds(logits, on_device)
        tokens = self._kernels.pick(logits, on_device, least, self.last_tokens, self._history)
        return Sampled(tokens, faults_of(processed), processed)

    def _noise_keys(self, slots: np.ndarray, positions: np.ndarray) -> np.ndarray:
        return _mix(_mix(self._seeds[slots]) + positions.astype(np.uint64))[..., None].view(np.uint32)

    def _rebuild_history(self, request: NewRequestData) -> None:
        history, length = self._history[request.slot], request.prompt_length
        row = np.zeros(len(history), np.int32)
        np.add.at(row, np.array(request.tokens[length:], np.int64), ONE_OUTPUT)
        is_text = np.ones(length, bool)
        for mm_input in request.extras.mm_inputs:
            is_text[mm_input.start : mm_input.start + mm_input.length] = False
        row[np.array(request.tokens[:length], np.int64)[is_text]] |= IN_PROMPT
        row[[token for token in request.sampling.stop_token_ids if 0 <= token < len(row)]] |= IS_STOP
        history.copy_(staged(row, history.device), non_blocking=True)


def _bounded(divisor: float) -> float:
    return min(max(divisor, _LEAST), _MOST)


def _mix(bits: np.ndarray) -> np.ndarray:
    """The SplitMix64 step: a bijection in which every bit affects every other."""
    bits = bits + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> 31)
