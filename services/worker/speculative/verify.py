"""Checks guessed tokens. A guess is a row of one token that follows a row of the same slot.

Every row is sampled with the noise of its own position, and a guess stands while it equals the sample
before it. So the output is what it would be without guesses.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..forward.input_batch import Rows
from ..kernels.device import upload
from ..protocol.scheduler_output import REJECTED, Fault, LateMask
from ..sampling.logprobs import PendingLogprobs
from ..sampling.output import end_step
from ..sampling.pipeline import LogitsPipeline, faults_of
from ..sampling.sampler import Sampler


def kept_rows(rows: Rows, fed: Tensor, sampled: Tensor) -> Tensor:
    """fed, sampled: each row's token, and the one after it. Returns whether no guess up to the row was wrong."""
    misses = (fed != sampled.roll(1)).cumsum(0)
    return misses == misses.index_select(0, upload(rows.run_firsts(), fed.device))


def marked(tokens: Tensor, kept: Tensor | None) -> Tensor:
    return tokens if kept is None else torch.where(kept, tokens, REJECTED)


def sample_in_turn(
    sampler: Sampler,
    guides: LogitsPipeline,
    rows: Rows,
    fed: Tensor,
    logits: Tensor,
    draws: np.ndarray,
    on_device: Tensor,
) -> tuple[Tensor, list[Fault | LateMask]]:
    """For penalties, grammars and processors, which must see each token that stands and no other.

    The rows after a wrong guess are not sampled.
    """
    guessed, given = [*rows.guessed().tolist(), False], fed.tolist()
    tokens, faults = torch.zeros_like(fed), list[Fault | LateMask]()
    turn = [row for row in range(len(given)) if not guessed[row]]
    while turn:
        index, guided = upload(np.array(turn), fed.device), guides.rows_of(rows.sampling_slots()[turn])
        steer = partial(guides.apply, guided) if guided else None
        tokens[index] = drawn = sampler.sample(logits[index], draws[turn], on_device[index], steer)
        faults += [fault._replace(row=turn[fault.row]) for fault in faults_of(guided)]
        launched = end_step(fed.device, drawn, PendingLogprobs([]), [])
        guides.note_output(guided, launched)
        outcomes = zip(turn, launched.wait(), strict=True)
        turn = [row + 1 for row, token in outcomes if guessed[row + 1] and given[row + 1] == token]
    return tokens, faults
