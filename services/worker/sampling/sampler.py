"""Each slot's sampling options and history, and which sampling kernels a step needs."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..forward.input_batch import Rows
from ..kernels.device import staged, upload
from ..kernels.dispatch import kernels_for
from ..kernels.operands import DRAW, IN_PROMPT, IS_STOP, ONE_OUTPUT
from ..protocol.scheduler_output import NewRequestData

_LEAST, _MOST = 1e-30, 1e30  # keeps divisors, and their inverses, within float32


class Sampler:
    def __init__(self, slots: int, vocabulary: int, device: torch.device) -> None:
        self.last_tokens = torch.zeros(slots, dtype=torch.int32, device=device)
        self._history = torch.empty(slots, vocabulary, dtype=torch.int32, device=device)
        self._kernels = kernels_for(device.type)
        self._options = np.zeros(slots, DRAW)
        self._options["top_p"] = 1
        self._seeds = np.zeros(slots, np.uint64)
        self._stops_from = np.zeros(slots, np.int64)  # the first position that may hold a stop token

    def add_request(self, new_request: NewRequestData) -> None:
        slot, sampling, tokens, prompt_length, _ = new_request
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
            self._rebuild_history(new_request)

    def draws(self, rows: Rows) -> np.ndarray:
        """How each row is to be sampled: [rows] of DRAW."""
        draws = self._options.take(rows.slots)
        positions = rows.starts + rows.sizes
        if draws["temperature"].any():
            draws["key"] = self._keys(rows.slots, positions)
        draws["slot"] = rows.sampling_slots()
        draws["bans_stops"] = positions < self._stops_from[rows.slots]
        draws["penalised"] = (draws["penalised"] | draws["bans_stops"]) & rows.samples
        return draws

    def move_back(self, rows: Rows, draws: np.ndarray, on_device: Tensor, lags: Tensor, most: int) -> None:
        """Give each row the noise of a position that lies `lags` earlier, [rows] on the device, up to `most`."""
        if draws["temperature"].any():
            positions = (rows.starts + rows.sizes)[:, None] - np.arange(most + 1)
            keys = upload(self._keys(rows.slots[:, None], positions).view(np.int32), lags.device)
            on_device[:, :2] = keys[torch.arange(len(lags), device=lags.device), lags]

    def _keys(self, slots: np.ndarray, positions: np.ndarray) -> np.ndarray:
        return _mix(_mix(self._seeds[slots]) + positions.astype(np.uint64))[..., None].view(np.uint32)

    def sample(
        self,
        logits: Tensor,
        draws: np.ndarray,
        on_device: Tensor,
        steer: Callable[[Tensor, bool], Tensor] | None = None,
    ) -> Tensor:
        """logits: [rows, vocabulary]. on_device: the draws, [rows, DRAW_WORDS]. Returns [rows], int32.

        `steer` comes after the penalties, and is told whether its logits are a copy that it may change.
        """
        if penalised := bool(draws["penalised"].any()):
            logits = self._kernels.penalise(logits, on_device, self._history)
        if steer:
            logits = steer(logits, penalised)
        least = None
        if draws["top_k"].any() or draws["min_p"].any() or (draws["top_p"] < 1).any():
            least = self._kernels.thresholds(logits, on_device)
        return self._kernels.pick(logits, on_device, least, self.last_tokens, self._history)

    def _rebuild_history(self, new_request: NewRequestData) -> None:
        history = self._history[new_request.slot]
        history_row = np.zeros(len(history), np.int32)
        np.add.at(
            history_row, np.array(new_request.tokens[new_request.prompt_length :], np.int64), ONE_OUTPUT
        )
        written = np.ones(new_request.prompt_length, bool)
        for mm_input in new_request.extras.mm_inputs:
            written[mm_input.start : mm_input.start + mm_input.length] = False
        history_row[np.array(new_request.tokens[: new_request.prompt_length], np.int64)[written]] |= IN_PROMPT
        history_row[
            [token for token in new_request.sampling.stop_token_ids if 0 <= token < len(history_row)]
        ] |= IS_STOP
        history.copy_(staged(history_row, history.device), non_blocking=True)


def _bounded(divisor: float) -> float:
    return min(max(divisor, _LEAST), _MOST)


def _mix(bits: np.ndarray) -> np.ndarray:
    """The SplitMix64 step: a bijection in which every bit affects every other."""
    bits = bits + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> 31)
