import copy
from itertools import chain

import pytest
import torch
from safetensors.torch import load_file

from kvbaton import trainer
from kvbaton.client import request
from testing.oracle import greedy
from testing.served import Served, wait_until
from tests.tiny_hybrids import save_tiny
from tests.tiny_models import save_tiny_model
from tests.worker.runner.driving import random_tokens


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
        for count, chunk in enumerate(mesh.client.stream_batch(requests * 4)):
            tokens[chunk.index] += chunk.token_ids
            if count == 20:
                mesh.client.drain("decode-0")
        assert tokens == expected * 4
        wait_until(lambda: mesh.pages_held() == 0)


@pytest.mark.gpu
def test_prefill_reads_decodes_answer_by_cuda_ipc_and_histories_come_back_from_host_memory(tiny):
    # A worker reads from a peer only if computing would take over 3 ms. With chunks of 64, an answer takes about that.
    flags = "--dtype", "float32", "--kv-tokens", 512, "--chunk-tokens", 16, "--no-pacing", "--max-running", 4
    options = {"temperature": 0, "ignore_eos": True}
    with Served(tiny, "--prefill", 1, "--reserve-tokens", 0, *flags) as mesh:
        histories = [random_tokens(150, seed) for seed in range(4)]
        for each in histories:
            each += mesh.client.generate(each, max_tokens=150, **options).token_ids
        for each in histories:
            answer = mesh.client.generate([*each, 5], max_tokens=10, **options)
            assert answer.cached_tokens >= 144 and list(answer.token_ids) == greedy(tiny, [*each, 5], 10)
        batch = mesh.client.generate_batch(
            [request([*each, 6], max_tokens=10, **options) for each in histories]
        )
        assert [list(each.token_ids) for each in batch] == [
            greedy(tiny, [*each, 6], 10) for each in histories
        ]
        prefill = mesh.workers()["prefill-0"]
        assert prefill.transport == "cuda_ipc"
        assert {each.name for each in prefill.tiers if each.hit_tokens} >= {"peer", "host"}


@pytest.mark.gpu
def test_layer_wise_prefill_beside_a_stream_in_graphs_equals_transformers(tiny):
    prompts, options = (
        [[5, 6, 7], list(range(300)), list(range(400, 500))],
        {"temperature": 0, "ignore_eos": True},
    )
    flags = "--dtype", "float32", "--chunk-tokens", 256, "--layerwise-tokens", 32, "--kv-tokens", 4096
    with Served(tiny, "--unified", 1, "--max-running", 4, *flags) as mesh:
        stream = mesh.client.stream(prompts[0], max_tokens=600, **options)
        first = next(stream)
        later = mesh.client.generate_batch([request(each, max_tokens=20, **options) for each in prompts[1:]])
        assert [token for chunk in (first, *stream) for token in chunk.token_ids] == greedy(
            tiny, prompts[0], 600
        )
        assert [list(each.token_ids) for each in later] == [greedy(tiny, each, 20) for each in prompts[1:]]


@pytest.mark.gpu
def test_disaggregated_workers_take_shared_weights_while_their_memory_is_released(checkpoints):
    prompt, flags = list(range(10, 100)), ("--dtype", "float32", "--kv-tokens", 4096, "--chunk-tokens", 64)
    with Served(checkpoints / "text", "--prefill", 1, "--max-running", 4, *flags) as mesh:
        for name in ("retrained", "text"):
            mesh.client.release_memory()
            trainer.share_weights(
                mesh.client, load_file(checkpoints / name / "model.safetensors", device="cuda")
            )
            mesh.client.resume_memory()
            wait_until(lambda: mesh.client.generate([5], max_tokens=2).token_ids and len(mesh.ready()) == 2)
            before = mesh.workers()["decode-0"].pages_received
            answer = mesh.client.generate(prompt, max_tokens=20, temperature=0, ignore_eos=True)
            assert list(answer.token_ids) == greedy(str(checkpoints / name), prompt, 20)
            assert mesh.workers()["decode-0"].pages_received > before
        assert mesh.workers()["decode-0"].transport == "cuda_ipc"


# The head sizes are those of published models, which have kernels of their own on a Hopper GPU.
_WIDE = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "max_position_embeddings": 4096,
    "initializer_range": 0.05,
}
_MLA = {
    "kv_lora_rank": 512,
    "q_lora_rank": None,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "head_dim": 64,
}
REAL_HEADS = {
    "qwen3": (save_tiny_model, {"head_dim": 128}),
    "deepseek_v3": (save_tiny_model, _MLA | {"v_head_dim": 128, "num_key_value_heads": 4}),
    "qwen3_5": (save_tiny, {"linear_key_head_dim": 128, "linear_value_head_dim": 128}),
    "granitemoehybrid": (save_tiny, {"mamba_d_state": 128, "head_dim": 64, "num_local_experts": 0}),
}


@pytest.mark.gpu
@pytest.mark.parametrize("family", REAL_HEADS)
def test_the_split_in_bfloat16_is_as_close_to_float32_as_transformers(tmp_path, family):
    save, config = REAL_HEADS[family]
    exact = save(tmp_path, family, **_WIDE | config)
    rounded = copy.deepcopy(exact)
    for parameter in rounded.parameters():  # and not the buffers: rope's frequencies stay in float32
        parameter.data = parameter.data.bfloat16()
    history, scored = random_tokens(2100), list(range(0, 320, 5))
    turns = [history[:2050], random_tokens(3, 1), random_tokens(70, 2), random_tokens(600, 3)], [history]
    options = {
        "max_tokens": 12,
        "temperature": 0,
        "ignore_eos": True,
        "logprobs": 0,
        "logprob_token_ids": scored,
    }
    flags = "--dtype", "bfloat16", "--chunk-tokens", 1200, "--kv-tokens", 8192, "--max-running", 8
    with Served(tmp_path, "--skip-tokenizer", "--prefill", 1, *flags) as mesh:
        answers = [
            answer
            for turn in turns
            for answer in mesh.client.generate_batch([request(each, **options) for each in turn])
        ]
        assert answers[-1].cached_tokens > 2000 and mesh.workers()["decode-0"].pages_received
    for prompt, answer in zip(chain(*turns), answers, strict=True):
        tokens = torch.tensor([[*prompt, *answer.token_ids[:-1]]])
        with torch.no_grad():
            wanted, theirs = (
                model(tokens).logits[0, len(prompt) - 1 :].float().log_softmax(-1)[:, scored]
                for model in (exact, rounded)
            )
        ours = torch.tensor([[each.logprob for each in position.chosen] for position in answer.logprobs])
        assert (ours - wanted).norm() < 1.5 * (theirs - wanted).norm()
