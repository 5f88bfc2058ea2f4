"""Logprobs and hidden states. Logprobs are the raw ones, before penalties, logits processors and temperature."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.device import upload
from ..protocol.failures import log_failure
from ..protocol.scheduler_output import Fault, LogprobsParams, PositionLogprobs, ScheduledLogprobs

BLOCK = 256  # prompt positions whose logits exist at once, however long the chunk


class _Block(NamedTuple):
    """Logprobs of some positions, on their way to the host."""

    owners: list[int]  # for each position, the index of its ScheduledLogprobs
    logprobs: Tensor  # [positions, 1 + chosen tokens]: the token's own, then those asked for by id
    top_logprobs: Tensor  # [positions, the largest top]
    top_ids: Tensor


class PendingLogprobs:
    """The logprobs and hidden states of one step. Adding waits for nothing; read them once it has finished."""

    def __init__(self, scheduled: list[ScheduledLogprobs]) -> None:
        self._scheduled = scheduled
        self.faults: dict[int, Fault] = {}  # by owner
        self._blocks: list[_Block] = []
        self._states: list[tuple[list[int], Tensor]] = []  # owners as in a block, and [positions, width]

    def add_prompts(self, states: Tensor, starts: list[int], logits_of: Callable[[Tensor], Tensor]) -> None:
        """Add prompt logprobs. states: [tokens, hidden], of the whole step; starts: each row's first there."""
        for index, entry in enumerate(self._scheduled):
            first = starts[entry.row] + entry.offset
            for at in range(0, len(entry.known) if _needs_logits(entry.wanted) else 0, BLOCK):
                tokens = entry.known[at : at + BLOCK]
                logits = logits_of(states[first + at : first + at + len(tokens)])
                self._add_isolated([index] * len(tokens), logits, _on(states.device, tokens))

    def add_sampled(self, logits: Tensor, tokens: Tensor) -> None:
        """logits: [rows, vocabulary]. tokens: [rows]."""
        scheduled = enumerate(self._scheduled)
        if owners := [index for index, each in scheduled if each.sampled and _needs_logits(each.wanted)]:
            rows = _on(logits.device, [self._scheduled[index].row for index in owners])
            self._add_isolated(owners, logits.index_select(0, rows), tokens.index_select(0, rows).long())

    def add_hidden_states(
        self, states: Tensor, starts: list[int] | None, norm: Callable[[Tensor], Tensor]
    ) -> None:
        """As in `add_prompts`; or with no `starts`, states are only the last of each row."""
        spans: dict[str, dict[int, range]] = {"each": {}, "sum": {}}
        for index, entry in enumerate(self._scheduled):
            if entry.wanted.states:
                first = starts[entry.row] + entry.offset if starts else entry.row
                spans[entry.wanted.states][index] = range(first, first + _length(entry))
        if not any(spans.values()):
            return
        normed = norm(states)
        if each := spans["each"]:
            positions = _on(states.device, [at for span in each.values() for at in span])
            self.add_vectors(
                [index for index in each for _ in each[index]], normed.index_select(0, positions)
            )
        if summed := spans["sum"]:
            sums = [normed[span.start : span.stop].sum(0, dtype=torch.float32) for span in summed.values()]
            self.add_vectors(list(summed), torch.stack(sums))

    def add_vectors(self, owners: list[int], vectors: Tensor) -> None:
        """vectors: [owners, width], each the next hidden state of its owner."""
        self._states.append((owners, vectors.to("cpu", non_blocking=True)))

    def read(self) -> list[list[PositionLogprobs]]:
        """For each ScheduledLogprobs of the step, a result for each of its positions."""
        found: list[list[PositionLogprobs]] = [[] for _ in self._scheduled]
        for owners, logprobs, *best in self._blocks:
            for index, own, top, top_ids in zip(owners, logprobs.tolist(), *_ranked(*best), strict=True):
                wanted = self._scheduled[index].wanted
                chosen = own[1 : 1 + len(wanted.token_ids)]
                found[index].append(
                    PositionLogprobs(own[0], top_ids[: wanted.top], top[: wanted.top], chosen)
                )
        states: dict[int, list[bytes]] = {}
        for owners, vectors in self._states:
            for index, vector in zip(owners, vectors.float().numpy(), strict=True):
                states.setdefault(index, []).append(vector.tobytes())
        for index, entry in enumerate(self._scheduled):
            if not _needs_logits(entry.wanted):
                count = 1 if entry.wanted.states == "sum" else _length(entry)
                found[index] = [PositionLogprobs(0.0, [], [], [])] * count
            if index in states and index not in self.faults:
                pairs = zip(found[index], states[index], strict=True)
                found[index] = [each._replace(state=state) for each, state in pairs]
        return found

    def _add_isolated(self, owners: list[int], logits: Tensor, tokens: Tensor) -> None:
        """If that raises, try each position alone, so that only the request at fault fails."""
        try:
            self._add(owners, logits, tokens)
        except Exception as error:
            if owners[0] == owners[-1]:
                row = self._scheduled[owners[0]].row
                self.faults[owners[0]] = Fault(row, "", log_failure("computing logprobs", error))
                return
            for at, owner in enumerate(owners):
                self._add_isolated([owner], logits[at : at + 1], tokens[at : at + 1])

    def _add(self, owners: list[int], logits: Tensor, tokens: Tensor) -> None:
        wanted = [self._scheduled[index].wanted for index in owners]
        logprobs, ids = _log_softmax(logits), tokens[:, None]
        if width := max(len(each.token_ids) for each in wanted):
            padded = [[*each.token_ids, *[0] * (width - len(each.token_ids))] for each in wanted]
            ids = torch.cat([ids, _on(logits.device, padded)], dim=1)
        parts = (logprobs.gather(1, ids), *logprobs.topk(max(each.top for each in wanted)))
        self._blocks.append(_Block(owners, *(part.to("cpu", non_blocking=True) for part in parts)))


def _log_softmax(logits: Tensor) -> Tensor:
    """Torch's order of summation depends on a row's alignment, so all rows get the same."""
    vocabulary = logits.shape[1]
    padded = F.pad(logits, (0, -vocabulary % 8), value=-torch.inf) if vocabulary % 8 else logits
    return padded.log_softmax(1, dtype=torch.float32)[:, :vocabulary]


def _ranked(logprobs: Tensor, ids: Tensor) -> list[list[Any]]:
    """Ties are common in 16 bits, and `topk` orders them by what else it was given. The lower id goes first."""
    order = np.lexsort((ids.numpy(), -logprobs.numpy()))
    return [np.take_along_axis(each.numpy(), order, 1).tolist() for each in (logprobs, ids)]


def _needs_logits(wanted: LogprobsParams) -> bool:
    return not wanted.states_only and wanted.states != "sum"


def _length(entry: ScheduledLogprobs) -> int:
    return len(entry.known) + entry.sampled


def _on(device: torch.device, numbers: list[int] | list[list[int]]) -> Tensor:
    return upload(np.array(numbers, np.int64), device)
