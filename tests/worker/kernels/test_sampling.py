import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from kvbaton.worker.kernels import sampling, sampling_ref, thresholds
from kvbaton.worker.kernels.operands import DRAW, DRAW_WORDS

VOCABULARY = 9001
FILTERS = [
    {},
    {"top_k": 1},
    {"top_k": 20},
    {"top_k": 5000},
    {"top_p": 0.0},
    {"top_p": 0.9},
    {"top_p": 0.7, "top_k": 40, "temperature": 2.5},
    {"min_p": 0.05},
    {"min_p": 1.0},
    {"min_p": 0.3, "top_p": 0.95, "top_k": 50},
    {"top_p": 0.5, "min_p": 0.1, "temperature": 1e-30},
    {"top_k": 9, "temperature": 1e30},
]


def draws_of(options):
    draws = np.zeros(len(options), DRAW)
    draws["key"] = np.random.default_rng(0).integers(2**32, size=(len(options), 2))
    for row, option in enumerate(options):
        for name, value in ({"slot": row, "temperature": 0.8, "top_p": 1, "repetition": 1} | option).items():
            draws[row][name] = value
    return torch.from_numpy(draws.view(np.int32).reshape(-1, DRAW_WORDS))


def test_thresholds_keep_the_same_tokens_as_a_sort(target):
    logits, draws = target.random(len(FILTERS), VOCABULARY, scale=3), draws_of(FILTERS)
    got = thresholds.thresholds(target.put(logits), target.put(draws)).cpu()
    expected = sampling_ref.thresholds(logits, draws)
    assert (logits >= got[:, None]).sum(1).tolist() == (logits >= expected[:, None]).sum(1).tolist()


def test_penalties_match_reference(target):
    penalties = {"penalised": 1, "repetition": 1.3, "frequency": 0.4, "presence": -0.2}
    draws = draws_of([penalties | {"slot": 2}, {"repetition": 2}, penalties | {"slot": 0, "bans_stops": 1}])
    logits, history = target.random(3, VOCABULARY), torch.randint(16, (3, VOCABULARY), dtype=torch.int32)
    got = sampling.penalise(*map(target.put, (logits, draws, history)))
    torch.testing.assert_close(got.cpu(), sampling_ref.penalise(logits, draws, history))


@pytest.mark.parametrize("filtered", [False, True])
def test_the_same_tokens_are_picked_and_noted(target, filtered):
    options = [{"temperature": value, "penalised": 1} for value in (0, 1e-30, 0.5, 1, 1, 1, 3, 1e30)]
    draws = draws_of([*options, {}, {"slot": -1}])
    logits = target.random(len(draws), VOCABULARY)
    least = torch.full([len(draws)], 2.0) if filtered else None
    state = torch.full([len(draws)], -5).int(), torch.zeros(len(draws), VOCABULARY).int()
    got_state = [target.put(part) for part in state]
    got_least = least.to(target.device) if filtered else None
    got = sampling.pick(target.put(logits), target.put(draws), got_least, *got_state)
    assert got.tolist()[:-1] == sampling_ref.pick(logits, draws, least, *state).tolist()[:-1]
    assert all(torch.equal(a.cpu(), b) for a, b in zip(got_state, state, strict=True))


def test_logits_that_are_not_numbers_give_a_token_of_the_vocabulary(target):
    logits = target.random(4, VOCABULARY)
    logits[0], logits[1], logits[2, 17], logits[3, 1:] = torch.nan, -torch.inf, torch.inf, torch.nan
    draws = target.put(draws_of([{"top_k": 5, "top_p": 0.9}, {"top_p": 0.9}, {"top_p": 0.9}, {}]))
    state = target.put(torch.zeros(4).int()), target.put(torch.zeros(4, VOCABULARY).int())
    logits = target.put(logits)
    tokens = sampling.pick(logits, draws, thresholds.thresholds(logits, draws), *state).tolist()
    assert all(0 <= token < VOCABULARY for token in tokens)
    assert tokens[2:] == [17, 0]


def test_masks_match_reference(target):
    logits = target.random(3, VOCABULARY)
    logits[0, :99], logits[2, :99] = torch.nan, -torch.inf
    masks, which = torch.randint(-(2**31), 2**31, (2, 290)).int(), torch.tensor([1, -1, 0]).int()
    got = sampling.mask(*map(target.put, (logits, masks, which)))
    assert torch.equal(got.cpu(), sampling_ref.mask(logits, masks, which))


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_masked_token_is_never_picked(target, value):
    draws = target.put(draws_of([{"temperature": 0}, {}, FILTERS[2], FILTERS[5], *FILTERS[-2:]]))
    logits, masks = torch.full([len(draws), VOCABULARY], torch.inf), torch.zeros(1, 282).int()
    logits[:, 4031], masks[0, 125] = value, -(2**31)
    logits = sampling.mask(*map(target.put, (logits, masks, torch.zeros(len(draws)).int())))
    state = target.put(torch.zeros(len(draws)).int()), target.put(torch.zeros(len(draws), VOCABULARY).int())
    assert sampling.pick(logits, draws, thresholds.thresholds(logits, draws), *state).unique().tolist() == [
        4031
    ]
