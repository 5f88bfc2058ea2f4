from dataclasses import replace

import numpy as np
import pytest
import torch

from kvbaton.worker.protocol.scheduler_output import LogprobsParams, ScheduledLogprobs
from tests.tiny_models import save_tiny_model
from tests.worker.runner.driving import DEVICES, Driver, open_runner, random_tokens

TOKENS = random_tokens(40)


def vectors(scores):
    return torch.tensor(np.stack([np.frombuffer(score.state, np.float32) for score in scores]))


@pytest.mark.parametrize("device", DEVICES)
def test_states_are_the_last_hidden_states_of_transformers(tmp_path, device):
    model = save_tiny_model(tmp_path, "qwen3")
    with torch.no_grad():
        output = model(torch.tensor([TOKENS]), output_hidden_states=True)
    states, logprobs = output.hidden_states[-1][0], output.logits[0].log_softmax(1)
    driver = Driver(open_runner(tmp_path, device=device, dtype="float32"))
    wishes = [
        LogprobsParams(states="sum"),
        LogprobsParams(),
        LogprobsParams(1, states="each"),
        LogprobsParams(1, (), "each", True),
    ]
    for slot in range(4):
        driver.new_request(slot, TOKENS)

    def scores(start, stop, offset, samples):
        step = driver.step(dict.fromkeys(range(4), TOKENS[start:stop]), samples)
        known = TOKENS[start + offset + 1 : stop + 1 - samples]
        scheduled = [
            ScheduledLogprobs(row, offset, known, samples, wanted) for row, wanted in enumerate(wishes)
        ]
        launched = driver.runner.launch(replace(step, logprobs=scheduled))
        launched.wait()
        return launched.logprobs()

    for start, stop, offset, samples in [
        (0, 20, 3, False),
        (20, 30, 0, True),
        (30, 39, 8, True),
        (39, 40, 0, True),
    ]:
        summed, plain, each, only = scores(start, stop, offset, samples)
        expected = states[start + offset : stop]
        torch.testing.assert_close(vectors(summed), expected.sum(0)[None], atol=1e-3, rtol=0)
        for found in (each, only):
            torch.testing.assert_close(vectors(found), expected, atol=1e-4, rtol=0)
        best = logprobs[start + offset : stop].amax(1).tolist()
        assert [score.top_logprobs[0] for score in each] == pytest.approx(best, abs=1e-4)
        assert not any(score.state for score in plain)
        assert not any(score.top_ids for score in only)
