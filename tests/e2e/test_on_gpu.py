import pytest

from benchmarks.oracle import greedy
from benchmarks.served import Served, wait_until
from kvbaton.client import request


@pytest.mark.gpu
@pytest.mark.parametrize(("transport", "path"), [("ucx", "cuda_ipc"), ("grpc", "grpc")])
def test_the_split_on_a_gpu_equals_transformers_through_retractions_and_a_drain(tiny, transport, path):
    prompts = [
        list(range(start, start + length))
        for start, length in enumerate([1, 15, 16, 17, 63, 64, 65, 130] * 2)
    ]
    requests = [request(prompt, max_tokens=60, temperature=0, ignore_eos=True) for prompt in prompts]
    flags = (
        "--dtype",
        "float32",
        "--chunk-tokens",
        64,
        "--kv-tokens",
        400,
        "--reserve-tokens",
        0,
        "--max-running",
        16,
    )
    with Served(tiny, "--decode", 2, "--transport", transport, *flags) as mesh:
        answers = mesh.client.generate_batch(requests)
        expected = [greedy(tiny, prompt, 60) for prompt in prompts]
        assert [list(answer.token_ids) for answer in answers] == expected
        assert sum(answer.retractions for answer in answers) > 0
        assert {worker.transport for worker in mesh.workers().values()} == {path}

        tokens = [[] for _ in range(4 * len(prompts))]
        for count, piece in enumerate(mesh.client.stream_batch(requests * 4)):
            tokens[piece.index] += piece.token_ids
            if count == 20:
                mesh.client.drain("decode-0")
        assert tokens == expected * 4
        wait_until(lambda: mesh.pages_held() == 0)
