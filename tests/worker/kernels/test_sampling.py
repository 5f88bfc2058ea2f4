import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from kvbaton.worker.kernels import sampling, sampling_ref, thresholds
from kvbaton.worker.kernels.operands import SAMPLING_ROW, SAMPLING_WORDS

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


def params_of(options):
    params = np.zeros(len(options), SAMPLING_ROW)
    params["key"] = np.random.default_rng(0).integers(2**32, size=(len(options), 2))
    for row, option in enumerate(options):
        for name, value in ({"slot": row, "temperature": 0.8, "top_p": 1, "repetition": 1} | option).items():
            params[row][name] = value
    return torch.from_numpy(params.view(np.int32).reshape(-1, SAMPLING_WORDS))


def test_thresholds_keep_the_same_tokens_as_a_sort(target):
    logits, params = target.random(len(FILTERS), VOCABULARY, scale=3), params_of(FILTERS)
    got = thresholds.thresholds(target.put(logits), target.put(params)).cpu()
    expected = sampling_ref.thresholds(logits, params)
    assert (logits >= got[:, None]).sum(1).tolist() == (logits >= expected[:, None]).sum(1).tolist()


def test_penalties_match_reference(target):
    penalties = {"penalised": 1, "repetition": 1.3, "frequency": 0.4, "presence": -0.2}
    params = params_of([penalties | {"slot": 2}, {"repetition": 2}, penalties | {"slot": 0, "bans_stops": 1}])
    logits, history = target.random(3, VOCABULARY), torch.randint(16, (3, VOCABULARY), dtype=torch.int32)
    got = sampling.penalise(*map(target.put, (logits, params, history)))
    torch.testing.assert_close(got.cpu(), sampling_ref.penalise(logits, params, history))


@pytest.mark.parametrize("filtered", [False, True])
def test_the_same_tokens_are_picked_and_noted(target, filtered):
    options = [{"temperature": value, "penalised": 1} for value in (0, 1e-30, 0.5, 1, 1, 1, 3, 1e30)]
    params = params_of([*options, {}, {"slot": -1}])
    logits = target.random(len(params), VOCABULARY)
    least = torch.full([len(params)], 2.0) if filtered else None
    state = torch.full([len(params)], -5).int(), torch.zeros(len(params), VOCABULARY).int()
    got_state = [target.put(part) for part in state]
    got_least = least.to(target.device) if filtered else None
    got = sampling.pick(target.put(logits), target.put(params), got_least, *got_state)
    assert got.tolist()[:-1] == sampling_ref.pick(logits, params, least, *state).tolist()[:-1]
    assert all(torch.equal(a.cpu(), b) for a, b in zip(got_state, state, strict=True))


def test_logits_that_are_not_numbers_give_a_token_of_the_vocabulary(target):
    logits = target.random(4, VOCABULARY)
    logits[0], logits[1], logits[2, 17], logits[3, 1:] = torch.nan, -torch.inf, torch.inf, torch.nan
    params = target.put(params_of([{"top_k": 5, "top_p": 0.9}, {"top_p": 0.9}, {"top_p": 0.9}, {}]))
    state = target.put(torch.zeros(4).int()), target.put(torch.zeros(4, VOCABULARY).int())
    logits = target.put(logits)
    tokens = sampling.pick(logits, params, thresholds.thresholds(logits, params), *state).tolist()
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
    params = target.put(params_of([{"temperature": 0}, {}, FILTERS[2], FILTERS[5], *FILTERS[-2:]]))
    logits, masks = torch.full([len(params), VOCABULARY], torch.inf), torch.zeros(1, 282).int()
    logits[:, 4031], masks[0, 125] = value, -(2**31)
    logits = sampling.mask(*map(target.put, (logits, masks, torch.zeros(len(params)).int())))
    state = target.put(torch.zeros(len(params)).int()), target.put(torch.zeros(len(params), VOCABULARY).int())
    assert sampling.pick(logits, params, thresholds.thresholds(logits, params), *state).unique().tolist() == [
        4031
    ]
