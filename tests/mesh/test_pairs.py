"""Every pair of features that the manual says works gives `transformers`' logprobs, and every other one is refused."""

import re

import pytest

from tests.mesh import pairs
from tests.mesh.rig import eventually
from tests.mesh.test_families import SCORED, check
from tests.mesh.test_images import CHAT
from tests.mesh.test_speculation import usage
from tests.tiny_models import save_tiny_adapter
from tests.tiny_qwen_vl import Oracle
from tests.worker.runner.driving import random_tokens

CASES = [
    pytest.param(
        set(row),
        id=", ".join(row),
        marks=[pytest.mark.slow] * (len(row) < 4 or bool(pairs.AXES["ranks"].keys() & row)),
    )
    for row in pairs.covering(pairs.documented())
]


def test_the_manual_has_what_start_up_accepts(tmp_path):
    assert pairs.documented() == pairs.ask_start_up(tmp_path), "run `make docs`"


@pytest.mark.parametrize("combination", CASES)
async def test_features_work_together_cold_and_on_a_hit(real, tmp_path, combination):
    flags, model = pairs.prepare(tmp_path, combination)
    model = type(model).from_pretrained(tmp_path / "float")  # with the weights as they were rounded
    flags |= {"load_roots": str(tmp_path), "speculate_backoff": "speculate" not in flags}
    stages = flags.pop("pp", 1)
    await real.serve(flags.pop("model"), "d1" if "Split" in combination else "u1", **flags)
    if "Split" in combination:
        await real.add("p1", pp=stages)
        await eventually(lambda: real.dispatcher.fleet.workers == 2)
    # An answer of two letters repeats itself, so that n-grams are found.
    options = {"regex": "[ab]{24}"} if "Grammar" in combination else {"allowed_token_ids": [67, 68]}
    options |= {"max_tokens": 24, "temperature": 2, "seed": 1, "logprobs": 0, "logprob_token_ids": SCORED}
    if "LoRA" in combination:
        model = save_tiny_adapter(tmp_path / "adapter", model, 1, target_modules=r".*layers.*\.o_proj")
        await real.client.load_adapter("adapter", tmp_path / "adapter")
        options["model"] = "adapter"
    prompt, before = CHAT if "Images" in combination else random_tokens(70, vocabulary=259), usage()
    for hit in (False, True):
        answer = await real.client.generate(prompt, **options)
        assert re.fullmatch("[ab]{24}", answer.text) and bool(answer.cached_tokens) == hit
        if "Images" in combination:
            Oracle(tmp_path / "float", model).check(prompt, answer, SCORED)
        else:
            check(model, prompt, answer)
    _, drafted, _ = usage() - before
    assert bool(drafted) == bool(combination & pairs.AXES["speculation"].keys())
    assert "Split" not in combination or real.workers["d1"].report().load.pages_received
