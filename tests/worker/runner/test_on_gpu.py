"""The whole runner on a GPU, at real widths with few layers."""

import json
from dataclasses import replace

import pytest
import torch
from llguidance import LLMatcher
from safetensors.torch import save_file

from kvbaton.worker.protocol.scheduler_output import (
    PENDING,
    Extras,
    LogprobsParams,
    Sampling,
    ScheduledLogprobs,
    SchedulerOutput,
)
from kvbaton.worker.sampling.output import SamplerOutput
from tests.tiny_models import save_tiny_model, save_tiny_tokenizer
from tests.worker.runner.driving import Driver, logits_on_a_schedule, open_runner, random_tokens

pytestmark = pytest.mark.gpu


def widths(hidden, heads, kv_heads, dim, mlp):
    names = "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim", "intermediate_size"
    sizes = dict(zip(names, (hidden, heads, kv_heads, dim, mlp), strict=True))
    return sizes | {
        "initializer_range": 1.5 * hidden**-0.5,
        "vocab_size": 5003,
        "max_position_embeddings": 4096,
    }


SMALL = widths(576, 9, 3, 64, 1536)
CASES = {
    "qwen3-8b": ("qwen3", widths(4096, 32, 8, 128, 12288), "bfloat16", True),
    "qwen2-0.5b": ("qwen2", widths(896, 14, 2, 64, 4864), "bfloat16", True),
    "smollm2 eager": ("llama", SMALL, "bfloat16", False),
    "smollm2 float16": ("llama", SMALL, "float16", True),
    "qwen3 float32": ("qwen3", widths(512, 8, 2, 128, 1024), "float32", True),
}
SCHEDULE = [
    {0: 2100},
    {1: 15, 2: 16},
    {0: 1, 3: 1, 1: 2, 2: 700},
    {2: 130},
    {1: 1, 0: 9},
    {0: 1},
    {0: 1, 1: 1, 2: 1},
    {slot: 3 + slot for slot in range(4, 70)},
    *(dict.fromkeys(range(rows), 1) for rows in (70, 40, 20, 9)),
]


@pytest.mark.parametrize("case", CASES)
def test_logits_are_as_close_to_float32_as_those_of_transformers(tmp_path, case):
    family, config, dtype, graphs = CASES[case]
    model = save_tiny_model(tmp_path, family, **config).cuda()
    options = {"max_running": 70, "chunk_tokens": 3000, "kv_tokens": 16384, "cuda_graphs": graphs}
    runner = open_runner(tmp_path, device="cuda", dtype=dtype, **options)
    sequences = [random_tokens(2200 if slot < 3 else 80, slot, 5003) for slot in range(70)]
    slots, positions, got = zip(*logits_on_a_schedule(runner, sequences, SCHEDULE), strict=True)

    @torch.no_grad()
    def oracle():
        logits = [model(torch.tensor([tokens]).cuda()).logits[0] for tokens in sequences]
        return (
            torch.stack([logits[slot][at] for slot, at in zip(slots, positions, strict=True)]).float().cpu()
        )

    exact = oracle()
    for parameter in model.parameters():  # and not the buffers: rope's frequencies stay in float32
        parameter.data = parameter.data.to(getattr(torch, dtype))
    ours, theirs = (
        (logits - exact).norm(dim=1) / exact.norm(dim=1) for logits in (torch.stack(got), oracle())
    )
    assert ours.max() < 1.5 * theirs.max() + 1e-4
    assert ours.mean() < 1.2 * theirs.mean() + 1e-4


def test_adapters_in_bfloat16_match_merged_weights(tmp_path):
    model = save_tiny_model(tmp_path, "qwen3", **widths(1024, 16, 8, 128, 3072)).cuda()
    options = {"max_running": 70, "chunk_tokens": 3000, "kv_tokens": 16384, "max_adapters": 3}
    runner = open_runner(tmp_path, device="cuda", dtype="bfloat16", **options)
    sequences = [random_tokens(2200 if slot < 3 else 80, slot, 5003) for slot in range(70)]
    merged = [{}]
    torch.manual_seed(0)
    for place, rank in enumerate((16, 5, 32), 1):
        tensors = {}
        merged.append({})
        for name, weight in model.named_parameters():
            if name.endswith("proj.weight"):
                a = torch.randn(rank, weight.shape[1]) * weight.shape[1] ** -0.5
                b = torch.randn(len(weight), rank) * 0.5 * rank**-0.5
                stem = f"base_model.model.{name.removesuffix('.weight')}"
                tensors |= {f"{stem}.lora_A.weight": a, f"{stem}.lora_B.weight": b}
                merged[place][name] = weight.detach() + (b @ a).cuda()
        save_file(tensors, tmp_path / "adapter_model.safetensors")
        (tmp_path / "adapter_config.json").write_text(
            json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": ".*proj"})
        )
        runner.controls.load_adapter(place, tmp_path)
    extras = [Extras((slot + 1) % 4) for slot in range(70)]
    with torch.no_grad():
        exact = [
            torch.func.functional_call(model, merged[each.adapter], torch.tensor([tokens]).cuda())
            .logits[0]
            .cpu()
            for tokens, each in zip(sequences, extras, strict=True)
        ]
    for slot, at, logits in logits_on_a_schedule(runner, sequences, SCHEDULE, extras):
        assert (logits - exact[slot][at]).norm() < 0.08 * exact[slot][at].norm()


def test_serving_compiles_nothing_and_never_waits_for_the_device(tmp_path, monkeypatch):
    from triton import knobs

    from kvbaton.worker.kernels.hopper import nvrtc

    save_tiny_model(tmp_path, "qwen3", **SMALL)
    save_tiny_tokenizer(tmp_path)
    options = {"max_running": 300, "chunk_tokens": 2500, "kv_tokens": 32768, "max_adapters": 2}
    runner = open_runner(tmp_path, device="cuda", **options)
    grammar = runner.controls.compile_grammar(LLMatcher.grammar_from_regex("[a-z]{99}"), [2])
    driver, compiled = Driver(runner), []
    monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda **details: compiled.append(details["repr"]))
    monkeypatch.setattr(nvrtc, "compile_kernel", lambda launch: pytest.fail(f"{launch.name} was compiled"))
    samplings = [Sampling(), Sampling(0.7), Sampling(0.7, top_p=0.9), Sampling(repetition_penalty=1.2)]
    samplings += [Sampling(0.7, top_k=5, min_tokens=3, stop_token_ids=frozenset({2}))]
    samplings += [Sampling(0.7, grammar=grammar), Sampling(logit_bias=((3, 1.0),), grammar=grammar)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        for turn, rows in enumerate([1, 2, 3, 5, 16, 17, 33, 65, 129, 257, 299]):
            for slot in range(rows + 1):
                driver.new_request(
                    slot, [5] * 7, samplings[turn % len(samplings)], extras=Extras(turn % 2 * (slot % 3))
                )
            runner.launch(driver.step({slot: [5] * 7 for slot in range(rows)}))
            decoding = {slot: [PENDING] for slot in range(rows)}
            runner.launch(driver.step(decoding))
            runner.launch(driver.step(decoding | {rows: [5] * (2 + 200 * turn)}))
            runner.launch(SchedulerOutput(swap_out=[(5, turn)], swap_in=[(5, turn)]))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    runner.pool.checksums([3, 4, 9])
    assert compiled == []


def test_the_pool_answers_while_steps_are_queued(tmp_path):
    save_tiny_model(tmp_path, "llama")
    runner = open_runner(tmp_path, device="cuda")
    pool, data = runner.pool, bytes(range(256)) * (runner.pool.page_bytes // 256)
    torch.cuda._sleep(4 * 10**9)  # about two seconds on the steps' stream
    queued = runner.launch(SchedulerOutput())
    pool.write([7], data)
    assert pool.read([7]) == data
    assert pool.checksums([7]) != pool.checksums([0])
    assert not queued.done.query()
    assert queued.wait() == []


@pytest.mark.parametrize(
    ("family", "config", "options"),
    [
        ("qwen3", widths(2048, 16, 8, 128, 6144), {}),
        ("qwen3", widths(2048, 16, 8, 128, 6144), {"weight_dtype": "fp8", "kv_dtype": "fp8"}),
        ("qwen3", widths(2048, 16, 8, 128, 6144), {"weight_dtype": "int4"}),
        ("qwen3_moe", widths(1024, 16, 4, 128, 512) | {"moe_intermediate_size": 512, "num_experts": 16}, {}),
    ],
    ids=["bfloat16", "fp8", "int4", "experts"],
)
def test_a_prompt_aside_and_the_streams_beside_it_do_not_disturb_each_other(
    tmp_path, monkeypatch, family, config, options
):
    save_tiny_model(tmp_path, family, **config)
    sizes = {"max_running": 48, "chunk_tokens": 3000, "kv_tokens": 65536, "side_by_side": True}
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("only a Hopper GPU is divided")
    runner = open_runner(tmp_path, device="cuda", dtype="bfloat16", **sizes, **options)
    wanted = LogprobsParams(token_ids=tuple(range(0, 5000, 20)))

    def launch(step):
        step.logprobs = [
            ScheduledLogprobs(at, row.size - 1, [], True, wanted) for at, row in enumerate(step.rows)
        ]
        return runner.launch(step)

    def run(division, together):
        driver = Driver(runner)
        for slot in range(41):
            driver.new_request(slot, [1])
        for slot in range(40):
            runner.launch(driver.step({slot: random_tokens(1100, slot)}))
        torch.cuda._sleep(4 * 10**8 * together)  # until both are queued
        # Two of these have no graph.
        chunks = [driver.step({40: random_tokens(size, size)}) for size in (700, 1, 2500, 300)]
        steps = [launch(replace(each, aside=division.decode_sms if division else 0)) for each in chunks]
        for each in () if together else steps:
            each.wait()
        decodes = [launch(driver.step({slot: [token] for slot in range(40)})) for token in range(8)]
        for each in steps:
            each.wait()
        steps = [runner.launch(SchedulerOutput(finishes_aside=True)) for _ in steps] if division else steps
        rows = [row for each in steps + decodes if each.wait() for row in each.logprobs()]
        return torch.tensor([row[0].chosen_logprobs for row in rows])

    # Decode keeps to its part in either order.
    monkeypatch.setattr(SamplerOutput, "has_ended", lambda _: False)
    plain = run(None, False)
    for division in runner.step_costs.divisions:
        apart = run(division, False)
        assert torch.equal(run(division, True), apart)
        assert (apart - plain).norm() < 0.1 * (plain - plain.mean()).norm()
