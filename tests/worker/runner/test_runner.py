import msgspec
import pytest
import torch

from kvbaton.worker.protocol.scheduler_output import PENDING, PageWrite, Sampling, SchedulerOutput
from tests.tiny_models import save_tiny_model
from tests.worker.runner.driving import Driver, open_runner, random_tokens

PROMPT = random_tokens(21)
VARIED = Sampling(0.9, top_k=50, top_p=0.95, seed=2**64 - 1, repetition_penalty=1.3, frequency_penalty=0.5)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("model")


@pytest.fixture(scope="module")
def model(folder):
    return save_tiny_model(folder, "qwen3")


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def runner(request, folder, model):
    return open_runner(folder, device=request.param, dtype="float32")


def decode(driver, slot, count):
    """Two steps are in flight, as in the engine."""
    tokens, last = [], driver.runner.launch(driver.step({slot: [PENDING]}))
    for _ in range(count - 1):
        before, last = last, driver.runner.launch(driver.step({slot: [PENDING]}))
        tokens += before.wait()
    return tokens + last.wait()


def generate(driver, slot, sampling, count, output=()):
    known = [*PROMPT, *output]
    driver.new_request(slot, known, sampling, len(PROMPT))
    driver.runner.launch(driver.step({slot: known[:9]}, samples=False)).wait()
    return driver.runner.launch(driver.step({slot: known[9:]})).wait() + decode(driver, slot, count - 1)


@pytest.mark.parametrize("penalty", [1.0, 1.5])
def test_greedy_output_equals_transformers(runner, model, penalty):
    expected = model.generate(
        torch.tensor([PROMPT]), max_new_tokens=30, eos_token_id=None, repetition_penalty=penalty
    )
    got = generate(Driver(runner), 3, Sampling(repetition_penalty=penalty), 30)
    assert got == expected[0, len(PROMPT) :].tolist()


def test_a_resumed_sequence_samples_the_same(runner):
    driver = Driver(runner)
    whole = generate(driver, 0, VARIED, 40)
    assert generate(driver, 5, VARIED, 15, whole[:25]) == whole[25:]
    assert generate(driver, 0, VARIED, 40) == whole
    assert generate(driver, 0, msgspec.structs.replace(VARIED, seed=1), 40) != whole


def test_stop_tokens_wait_for_min_tokens(runner):
    driver = Driver(runner)
    allowed = set(range(100, 110))
    sampling = Sampling(1.0, seed=3, stop_token_ids=frozenset(range(320)) - allowed, min_tokens=6)
    assert [token in allowed for token in generate(driver, 0, sampling, 7)] == [True] * 6 + [False]


def test_a_sequence_goes_on_after_a_swap_to_other_pages(runner):
    driver = Driver(runner)
    expected = generate(driver, 0, VARIED, 20)
    output = generate(driver, 1, VARIED, 10)
    old = driver.pages[1]
    assert runner.launch(SchedulerOutput(swap_out=[(page, at) for at, page in enumerate(old)])).wait() == []
    runner.pool.tensor[old] = torch.nan
    driver.new_request(2, PROMPT + output, VARIED, len(PROMPT))
    driver.pages[2], driver.computed[2] = [driver.free.pop() for _ in old], driver.computed[1]
    step = driver.step({2: output[-1:]})
    step.swap_in = [(page, at) for at, page in enumerate(driver.pages[2])]
    step.page_writes.append(PageWrite(2, 0, driver.pages[2]))
    assert output + runner.launch(step).wait() + decode(driver, 2, 9) == expected
