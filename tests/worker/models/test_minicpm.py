import json

import pytest
import torch

from kvbaton.errors import StartupError
from tests.tiny_minicpm import SPARSE, save_tiny_minicpm
from tests.worker.runner.driving import check_logits, open_runner, pad_steps, random_tokens


@pytest.mark.parametrize("page_size", [2, 32])
def test_sparse_logits_equal_a_loop_over_queries(tmp_path, page_size):
    oracle = save_tiny_minicpm(tmp_path)
    runner = open_runner(tmp_path, page_size=page_size)
    pad_steps(runner)
    check_logits(runner, oracle, length=120)
    tokens = torch.tensor([random_tokens(120)])
    change = (oracle(tokens).logits - save_tiny_minicpm(tmp_path, None)(tokens).logits)[0].abs().amax(1)
    assert change[: SPARSE["dense_len"] - 1].max() < 1e-5 < 1e-3 < change[SPARSE["dense_len"] - 1 :].min()


@pytest.mark.parametrize(
    "sparse", [None, SPARSE | {"topk": 12, "dense_len": 0}], ids=["dense", "every block"]
)
def test_with_every_block_chosen_it_is_dense(tmp_path, sparse):
    dense = save_tiny_minicpm(tmp_path, None)
    save_tiny_minicpm(tmp_path, sparse)
    check_logits(open_runner(tmp_path), dense, length=200)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"use_nope": True}, "use_nope"),
        ({"kernel_size": 5}, "kernel_size"),
        ({"topk": 1}, "topk"),
        ({"window_size": 20}, "window_size"),
        ({"top_k": 4}, "topk"),
    ],
)
def test_unsupported_shapes_are_refused(tmp_path, change, named):
    save_tiny_minicpm(tmp_path)
    with pytest.raises(StartupError, match=named):
        open_runner(tmp_path, config_override=json.dumps({"sparse_config": SPARSE | change}))
