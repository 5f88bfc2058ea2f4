from functools import partial

from kvbaton.worker.batching.layerwise import LayerwiseBuilder
from tests.toy_model import LAYERS, reference
from tests.worker.batching.scheduling import Bench


def layerwise_bench():
    return Bench(9999, slots=99, builder=partial(LayerwiseBuilder, num_layers=LAYERS, slice_tokens=8))


def test_a_decode_step_runs_after_each_slice_of_a_prompt():
    bench = layerwise_bench()
    bench.add(1, 99)
    bench.step()
    prompt = bench.add(64, 1)
    layers = [bench.step().layers for _ in range(6)]
    assert layers == [range(1), None, range(1, 2), None, range(2, 3), None]
    assert prompt.tokens[64:] == reference([2] * 64, 1)


def test_a_sequence_that_comes_with_one_token_left_is_not_starved():
    bench = layerwise_bench()
    short = [bench.add([1], 999)]
    for step in range(60):
        bench.add(64, 1)
        if step == 10:
            short.append(bench.add([1], 999))
        bench.step()
    assert all(len(each.tokens) > 15 for each in short)


def test_a_multi_sequence_request_is_not_starved_by_other_prompts():
    bench = layerwise_bench()
    bench.add(1, 999)
    bench.step()
    batch = bench.add(128, 1, multi_sequence=True)
    for _ in range(40):
        bench.add(64, 1)
        bench.step()
    assert batch.num_output_tokens == 1
