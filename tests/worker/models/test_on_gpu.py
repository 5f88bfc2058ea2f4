"""The families with blocks of their own, in CUDA graphs."""

from functools import partial

import pytest

from kvbaton.worker.kernels.operands import BatchShape
from tests.tiny_hybrids import save_tiny
from tests.tiny_minicpm import save_tiny_minicpm
from tests.tiny_models import save_tiny_model
from tests.worker.models.test_families import MODELS
from tests.worker.runner.driving import GREEDY, Driver, check_logits, continuation, open_runner, random_tokens

SAVERS = {name: partial(save_tiny, family=name) for name in ("qwen3_next", "granitemoehybrid", "nemotron_h")}
SAVERS["minicpm"] = save_tiny_minicpm
for _name in (
    "glm_moe_dsa with shared indexers",
    "minimax_m2",
    "ministral3",
    "gpt_oss",
    "gemma4 with experts",
    "gemma4 with shared KV",
):
    SAVERS[_name] = partial(save_tiny_model, family=MODELS[_name][0], **MODELS[_name][1])
pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("family", SAVERS)]


def test_graphs_match_the_oracle(tmp_path, family):
    model, shapes = SAVERS[family](tmp_path), [BatchShape(4, 4, 4, 0), BatchShape(128, 8, 4, 8)]
    check_logits(open_runner(tmp_path, shapes, device="cuda", dtype="float32"), model, tolerance=2e-3)


def test_a_sequence_comes_out_the_same_twice_after_the_whole_warm_up(tmp_path, family):
    SAVERS[family](tmp_path)
    driver = Driver(open_runner(tmp_path, device="cuda", dtype="bfloat16", max_running=2, chunk_tokens=16))
    first, again = (continuation(driver, slot, random_tokens(12), GREEDY, 80)[0] for slot in (0, 1))
    assert first == again and len(set(first)) > 1
