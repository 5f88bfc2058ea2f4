"""Logprobs: the model's own, before penalties, temperature and filters."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..batching.step import Score, Scoring
from .device import staged

BLOCK = 256  # prompt positions whose logits exist at once, however long the chunk


class _Block(NamedTuple):
    """Scores of some positions, on their way to the host."""

    owners: list[int]  # for each position, the index of its scoring
    logprobs: Tensor  # [positions, 1 + chosen tokens]: the token's own, then those asked for by id
    top_logprobs: Tensor  # [positions, the largest top]
    top_ids: Tensor


class Scores:
    """The scores of one step. Adding them waits for nothing; read them once the step has finished."""

    def __init__(self, scorings: list[Scoring]) -> None:
        self._scorings = scorings
        self._blocks: list[_Block] = []

    def add_known(self, states: Tensor, starts: list[int], logits_of: Callable[[Tensor], Tensor]) -> None:
        """Score tokens of prompts. states: [tokens, hidden], of the whole step; starts: each row's first there."""
        for index, scoring in enumerate(self._scorings):
            first = starts[scoring.row] + scoring.offset
            for at in range(0, len(scoring.known), BLOCK):
                tokens = scoring.known[at : at + BLOCK]
                logits = logits_of(states[first + at : first + at + len(tokens)])
                self._add([index] * len(tokens), logits, _on(states.device, tokens))

    def add_sampled(self, logits: Tensor, tokens: Tensor) -> None:
        """logits: [rows, vocabulary]. tokens: [rows]."""
        if owners := [index for index, scoring in enumerate(self._scorings) if scoring.sampled]:
            rows = _on(logits.device, [self._scorings[index].row for index in owners])
            self._add(owners, logits.index_select(0, rows), tokens.index_select(0, rows).long())

    def read(self) -> list[list[Score]]:
        """For each scoring, a score for each of its positions."""
        found: list[list[Score]] = [[] for _ in self._scorings]
        for owners, *tensors in self._blocks:
            for index, own, top, top_ids in zip(owners, *(each.tolist() for each in tensors), strict=True):
                wanted = self._scorings[index].wanted
                chosen = own[1 : 1 + len(wanted.token_ids)]
                found[index].append(Score(own[0], top_ids[: wanted.top], top[: wanted.top], chosen))
        return found

    def _add(self, owners: list[int], logits: Tensor, tokens: Tensor) -> None:
        wanted = [self._scorings[index].wanted for index in owners]
        logprobs, ids = logits.log_softmax(1, dtype=torch.float32), tokens[:, None]
        if width := max(len(each.token_ids) for each in wanted):
            padded = [[*each.token_ids, *[0] * (width - len(each.token_ids))] for each in wanted]
            ids = torch.cat([ids, _on(logits.device, padded)], dim=1)
        parts = (logprobs.gather(1, ids), *logprobs.topk(max(each.top for each in wanted)))
        self._blocks.append(_Block(owners, *(part.to("cpu", non_blocking=True) for part in parts)))


def _on(device: torch.device, numbers: list[int] | list[list[int]]) -> Tensor:
    return staged(np.array(numbers, np.int64), device).to(device, non_blocking=True)
