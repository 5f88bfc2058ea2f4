"""Logprobs and states: the model's own, before penalties, bias, grammars, temperature and filters."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..kernels.device import upload
from ..protocol.failures import log_failure
from ..protocol.scheduler_output import Fault, LogprobsParams, PositionLogprobs, ScheduledLogprobs

BLOCK = 256  # prompt positions whose logits exist at once, however long the chunk


class _Block(NamedTuple):
    """Scores of some positions, on their way to the host."""

    owners: list[int]  # for each position, the index of its scoring
    logprobs: Tensor  # [positions, 1 + chosen tokens]: the token's own, then those asked for by id
    top_logprobs: Tensor  # [positions, the largest top]
    top_ids: Tensor


class PendingLogprobs:
    """The scores of one step. Adding them waits for nothing; read them once the step has finished."""

    def __init__(self, scorings: list[ScheduledLogprobs]) -> None:
        self._scorings = scorings
        self.faults: dict[int, Fault] = {}  # by the index of the scoring
        self._blocks: list[_Block] = []
        self._states: list[tuple[list[int], Tensor]] = []  # owners as in a block, and [positions, width]

    def add_known(self, states: Tensor, starts: list[int], logits_of: Callable[[Tensor], Tensor]) -> None:
        """Score tokens of prompts. states: [tokens, hidden], of the whole step; starts: each row's first there."""
        for index, scoring in enumerate(self._scorings):
            first = starts[scoring.row] + scoring.offset
            for at in range(0, len(scoring.known) if _needs_logits(scoring.wanted) else 0, BLOCK):
                tokens = scoring.known[at : at + BLOCK]
                logits = logits_of(states[first + at : first + at + len(tokens)])
                self._add_or_blame([index] * len(tokens), logits, _on(states.device, tokens))

    def add_sampled(self, logits: Tensor, tokens: Tensor) -> None:
        """logits: [rows, vocabulary]. tokens: [rows]."""
        scorings = enumerate(self._scorings)
        if owners := [index for index, each in scorings if each.sampled and _needs_logits(each.wanted)]:
            rows = _on(logits.device, [self._scorings[index].row for index in owners])
            self._add_or_blame(owners, logits.index_select(0, rows), tokens.index_select(0, rows).long())

    def add_states(self, states: Tensor, starts: list[int] | None, norm: Callable[[Tensor], Tensor]) -> None:
        """As in `add_known`; or with no `starts`, states are only the last of each row."""
        spans: dict[str, dict[int, range]] = {"each": {}, "sum": {}}
        for index, scoring in enumerate(self._scorings):
            if scoring.wanted.states:
                first = starts[scoring.row] + scoring.offset if starts else scoring.row
                spans[scoring.wanted.states][index] = range(first, first + _length(scoring))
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
        """vectors: [owners, width], each the next state of the scoring with that index."""
        self._states.append((owners, vectors.to("cpu", non_blocking=True)))

    def read(self) -> list[list[PositionLogprobs]]:
        """For each scoring, a score for each of its positions."""
        found: list[list[PositionLogprobs]] = [[] for _ in self._scorings]
        for owners, *tensors in self._blocks:
            for index, own, top, top_ids in zip(owners, *(each.tolist() for each in tensors), strict=True):
                wanted = self._scorings[index].wanted
                chosen = own[1 : 1 + len(wanted.token_ids)]
                found[index].append(
                    PositionLogprobs(own[0], top_ids[: wanted.top], top[: wanted.top], chosen)
                )
        states: dict[int, list[bytes]] = {}
        for owners, vectors in self._states:
            for index, vector in zip(owners, vectors.float().numpy(), strict=True):
                states.setdefault(index, []).append(vector.tobytes())
        for index, scoring in enumerate(self._scorings):
            if not _needs_logits(scoring.wanted):
                count = 1 if scoring.wanted.states == "sum" else _length(scoring)
                found[index] = [PositionLogprobs(0.0, [], [], [])] * count
            if index in states and index not in self.faults:
                pairs = zip(found[index], states[index], strict=True)
                found[index] = [score._replace(state=state) for score, state in pairs]
        return found

    def _add_or_blame(self, owners: list[int], logits: Tensor, tokens: Tensor) -> None:
        try:
            self._add(owners, logits, tokens)
        except Exception as error:
            if owners[0] == owners[-1]:
                row = self._scorings[owners[0]].row
                self.faults[owners[0]] = Fault(row, "", log_failure("scoring", error))
                return
            for at, owner in enumerate(owners):
                self._add_or_blame([owner], logits[at : at + 1], tokens[at : at + 1])

    def _add(self, owners: list[int], logits: Tensor, tokens: Tensor) -> None:
        wanted = [self._scorings[index].wanted for index in owners]
        logprobs, ids = logits.log_softmax(1, dtype=torch.float32), tokens[:, None]
        if width := max(len(each.token_ids) for each in wanted):
            padded = [[*each.token_ids, *[0] * (width - len(each.token_ids))] for each in wanted]
            ids = torch.cat([ids, _on(logits.device, padded)], dim=1)
        parts = (logprobs.gather(1, ids), *logprobs.topk(max(each.top for each in wanted)))
        self._blocks.append(_Block(owners, *(part.to("cpu", non_blocking=True) for part in parts)))


def _needs_logits(wanted: LogprobsParams) -> bool:
    return not wanted.states_only and wanted.states != "sum"


def _length(scoring: ScheduledLogprobs) -> int:
    return len(scoring.known) + scoring.sampled


def _on(device: torch.device, numbers: list[int] | list[list[int]]) -> Tensor:
    return upload(np.array(numbers, np.int64), device)
