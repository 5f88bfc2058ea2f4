import pytest

from benchmarks.shapes import write_model
from kvbaton.client import request
from testing.served import Served, metrics
from tests.worker.runner.driving import random_tokens

NARROW = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 1024, "initializer_range": 0.1}
NARROW |= {"num_attention_heads": 2, "num_key_value_heads": 1}
NARROW |= {"linear_num_value_heads": 2, "linear_num_key_heads": 1}
# The few allowed tokens repeat, which gives n-gram drafts. Logprobs are still those of all tokens.
OPTIONS = {"max_tokens": 150, "ignore_eos": True, "logprobs": 3, "allowed_token_ids": [5, 6, 7]}


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "swap_gib"), [("qwen3-8b", 0), ("qwen3.5-9b", 0), ("qwen3.5-9b", 1)])
def test_preemption_and_speculation_change_no_bit(on_hopper, tmp_path, shape, swap_gib):
    write_model(tmp_path, shape, layers=4, **NARROW)
    flags = "--unified", 1, "--random-weights", "--deterministic", "--chunk-tokens", 256, "--max-running", 8
    flags += "--kv-tokens", 512, "--reserve-tokens", 0, "--swap-gib", swap_gib, "--host-cache-gib", swap_gib
    requests = [
        request(random_tokens(30 + 9 * seed, seed), temperature=seed % 2, seed=seed, **OPTIONS)
        for seed in range(8)
    ]
    with Served(tmp_path, *flags, "--speculate", "ngram", "--no-speculate-backoff") as mesh:
        crowd = mesh.client.generate_batch(requests)
        assert sum(each.retractions for each in crowd) > 0
        (worker,) = mesh.workers().values()
        assert worker.effective["deterministic"] == "on"
        counts = metrics(worker.metrics_address)
        assert counts["kvbaton_guessed_tokens_total"] > counts["kvbaton_accepted_tokens_total"] > 0
    with Served(tmp_path, *flags) as mesh:
        alone = [mesh.client.generate_batch([each])[0] for each in requests]
    assert [list(each.logprobs) for each in crowd] == [list(each.logprobs) for each in alone]
