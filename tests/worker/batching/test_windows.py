"""The batch scheduler on the KV cache specs of real sliding-window models."""

from benchmarks.planning import prefill
from kvbaton.worker.kvcache.spec import KVCacheSpec

GEMMA3_12B, MISTRAL_7B = KVCacheSpec(16, True, 1024, 5), KVCacheSpec(16, False, 4096, 1)


def test_a_long_gemma_request_holds_under_a_third_of_full_attention_even_in_prefill():
    assert prefill(GEMMA3_12B, 42000, [32768]).most_held < 6 * 32768 // 16 / 3


def test_prompts_keep_their_large_chunks_on_a_full_pool():
    assert prefill(GEMMA3_12B, 42000, [32000] * 24).steps < 2.5 * 24 * 32000 / 8192
    longest = GEMMA3_12B.longest(10000, 10**6)
    assert prefill(GEMMA3_12B, 10000, [longest - 1]).steps < 3 * longest / 4096


def test_a_prompts_snapshots_take_a_fraction_of_full_attention():
    assert prefill(MISTRAL_7B, 42000, [32768], chunk_tokens=512).cached < 32768 // 16 / 2
