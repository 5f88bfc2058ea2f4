"""With --deterministic, whole models give the same logits however their tokens are divided into steps."""

import json
import random

import pytest
import torch

from benchmarks.features import write_adapter
from benchmarks.shapes import write_model
from kvbaton.worker.kernels.operands import BatchShape
from kvbaton.worker.protocol.scheduler_output import (
    Extras,
    LogprobsParams,
    Sampling,
    ScheduledLogprobs,
)
from tests.worker.runner.driving import Driver, logits_on_a_schedule, open_runner, random_tokens

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("on_hopper")]
LENGTHS = [9000, 2500, 1100, *[60] * 67]
GRAPHS = [BatchShape(1, 1, 1, 0), BatchShape(16, 16, 16, 0), BatchShape(128, 40, 32, 8)]


def runner_of(folder, shape, layers=2, vocabulary=32003, **options):
    write_model(folder, shape, layers=layers, vocab_size=vocabulary)
    options = {"deterministic": True, "kv_tokens": 32768, "max_running": 70, "chunk_tokens": 8192} | options
    return open_runner(folder, GRAPHS, device="cuda", dtype="bfloat16", random_weights=True, **options)


def schedule(seed, crowd, stride):
    """Rows end at positions that all schedules share. A step has up to `crowd` rows, of up to `stride` such stops."""
    chance, left = random.Random(seed), {}
    for slot, length in enumerate(LENGTHS):
        starts = random.Random(slot).sample(range(1, length - 4), 3 + length // 300)
        left[slot] = sorted({length, *(start + more for start in starts for more in range(4))})
    done = dict.fromkeys(left, 0)
    while left:
        sizes = {}
        for slot in chance.sample(list(left), min(len(left), chance.randint(1, crowd))):
            count = min(chance.choice([1, 1, chance.randint(1, stride)]), len(left[slot]))
            if sum(sizes.values()) + (size := left[slot][count - 1] - done[slot]) <= 8192:
                sizes[slot], done[slot], left[slot] = size, done[slot] + size, left[slot][count:]
        left = {slot: stops for slot, stops in left.items() if stops}
        if sizes:
            yield dict(sorted(sizes.items(), key=lambda each: each[1] > 1))


def share_that_differs(runner, extras=None):
    sequences = [random_tokens(length, slot, 32000) for slot, length in enumerate(LENGTHS)]
    alone, *others = (
        {(slot, at): logits for slot, at, logits in logits_on_a_schedule(runner, sequences, steps, extras)}
        for steps in (schedule(0, 1, 1), schedule(1, 70, 1), schedule(2, 20, 9), schedule(3, 70, 100))
    )
    assert all(each.isfinite().all() and each.std() > 0 for each in alone.values())
    equal = [torch.equal(logits, alone[place]) for each in others for place, logits in each.items()]
    assert len(equal) > 1000
    return equal.count(False) / len(equal)


@pytest.mark.parametrize(
    ("shape", "layers", "options"),
    [
        ("qwen3-8b", 2, {}),
        ("qwen3-8b", 2, {"weight_dtype": "fp8", "kv_dtype": "fp8"}),
        ("qwen3-8b", 2, {"weight_dtype": "int4"}),
        ("qwen3-30b-a3b", 2, {}),
        ("qwen3-30b-a3b", 2, {"weight_dtype": "fp8"}),
        ("qwen3.5-35b-a3b", 4, {"kv_tokens": 400_000}),
        ("gpt-oss-20b", 2, {"kv_tokens": 65536}),
        ("gemma-4-26b-a4b", 6, {"kv_tokens": 262_144}),
    ],
    ids=str,
)
def test_logits_are_bit_equal(tmp_path, shape, layers, options):
    assert share_that_differs(runner_of(tmp_path, shape, layers, **options)) == 0


def test_logits_are_bit_equal_with_adapters_and_beside_them(tmp_path):
    runner = runner_of(tmp_path, "qwen3-8b", max_adapters=1, weight_dtype="fp8")
    write_adapter(tmp_path / "adapter", json.loads((tmp_path / "config.json").read_text()))
    runner.controls.load_adapter(1, tmp_path / "adapter")
    assert share_that_differs(runner, [Extras(slot % 2) for slot in range(len(LENGTHS))]) == 0


def test_logits_differ_without_the_mode(tmp_path):
    assert share_that_differs(runner_of(tmp_path, "qwen3-8b", deterministic=False)) > 0.5


@pytest.mark.parametrize("vocabulary", [32003, 151936])
def test_samples_and_logprobs_do_not_depend_on_what_other_rows_ask_for(tmp_path, vocabulary):
    runner = runner_of(tmp_path, "qwen3-0.6b", vocabulary=vocabulary)
    own = [
        Sampling(),
        Sampling(0.8, seed=1),
        Sampling(0.7, top_p=0.9, seed=2),
        Sampling(1.0, top_k=40, seed=3),
    ]
    neighbours = [Sampling(1.0, top_p=0.5, presence_penalty=1.0)] * 61

    def run(samplings):
        """By sampling. Later rows ask for more logprobs."""
        driver, results = Driver(runner), {each: [] for each in samplings}
        for slot, sampling in enumerate(samplings):
            driver.new_request(slot, [1], sampling)
        for token in range(100):
            step = driver.step({slot: [token] for slot in range(len(samplings))})
            tops = (LogprobsParams(20 if each in own else 100) for each in samplings)
            step.logprobs = [ScheduledLogprobs(row, 0, [], True, top) for row, top in enumerate(tops)]
            output = runner.launch(step)
            for sampling, *result in zip(samplings, output.wait(), output.logprobs(), strict=True):
                results[sampling].append(result)
        return results

    together = run(neighbours + own)
    assert all(run([each])[each] == together[each] for each in own)
