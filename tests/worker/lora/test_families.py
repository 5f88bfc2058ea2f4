"""Adapters that PEFT saved, on every family, against PEFT's logits."""

import json
from functools import cache

import pytest
import torch
from peft import LoraConfig, PeftModel
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from kvbaton.config.parallel import ParallelSizes
from kvbaton.errors import RequestError
from kvbaton.worker.kernels.operands import BatchShape
from kvbaton.worker.protocol.scheduler_output import Extras
from tests.tiny_fp8 import save_fp8
from tests.tiny_models import save_tiny_adapter, save_tiny_model, save_tiny_vision_model
from tests.worker.distributed.test_partition import FAMILIES
from tests.worker.distributed.together import Together
from tests.worker.models.test_families import GEMMA4_EDGE
from tests.worker.runner.driving import DEVICES, Driver, logits_on_a_schedule, open_runner, random_tokens

DOWN = {"target_modules": [], "target_parameters": ["experts.down_proj"], "r": 3}
# A second adapter for each family, which leaves parts of its stacked layers alone.
SOME = {
    "llama": {"target_modules": ["k_proj", "up_proj"], "r": 7},
    "mistral": {"target_modules": ["o_proj"]},
    "gemma3": {"target_modules": ["gate_proj", "down_proj"], "use_rslora": True},
    "minicpm": {"target_modules": ["q_proj", "down_proj"]},
    "qwen3_5": {"target_modules": ["in_proj_z", "in_proj_a"]},
    "qwen3_moe": DOWN,
    "fused experts": {"target_modules": ["v_proj"], "target_parameters": ["mlp.experts.gate_up_proj"]},
    "deepseek_v3": {"target_modules": ["q_b_proj"], "target_parameters": ["gate.weight"]},
    "plain queries": {"target_modules": ["kv_b_proj"], "r": 7},
    "qwen3_next": {"target_modules": ["shared_expert_gate", "in_proj_ba"]},
    "gpt_oss": {"target_modules": ["q_proj", "o_proj"]},
    "gemma4": DOWN | {"target_modules": ["k_proj", "router.proj"]},
    "phi3": {"target_modules": ["qkv_proj"]},
    "minimax_m2": DOWN,
    "glm_moe_dsa": {"target_modules": ["wq_b", "wk", "o_proj"]},
    "nemotron_h": {"target_modules": ["in_proj", "up_proj"], "target_parameters": ["experts.up_proj"]},
    "granite": DOWN | {"target_parameters": ["router.weight", "gate_up_proj", "down_proj"]},
}
OPTIONS = {"max_adapters": 3, "max_adapter_rank": 7}  # one LoRA slot stays empty
SEQUENCES, SLOTS = [random_tokens(44, seed) for seed in range(4)], [1, 0, 2, 1]
# The first step has no graph, the last has only decode rows, and the others are padded to the mixed graph.
SCHEDULE = [{0: 40, 1: 9, 2: 35}, {0: 1, 1: 1, 3: 20, 2: 5}, {1: 3}, {0: 1, 2: 1, 3: 1}]
GRAPHS = [BatchShape(4, 4, 4, 0), BatchShape(64, 8, 4, 8)]


@torch.no_grad()
def logits_of(model):
    return torch.cat([model(torch.tensor([tokens])).logits for tokens in SEQUENCES])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives a family's folder, with `model` and the adapters `1` and `2`, and the logits by LoRA slot."""

    @cache
    def save(family, fp8=False):
        root = tmp_path_factory.mktemp("lora")
        model = FAMILIES[family](root / ("float" if fp8 else "model"))
        if fp8:
            save_fp8(root / "float", root / "model", "blocks")
            model = AutoModelForCausalLM.from_pretrained(root / "float")
        every = {"target_modules": "all-linear"}  # with the vision tower of Qwen3.5, which is not run
        if family == "nemotron_h":  # PEFT refuses its out_proj
            every = {"target_modules": r".*\.(in|[qkvo]|up|down|fc._latent)_proj"}
        configs = enumerate((every, SOME[family]), 1)
        adapted = [save_tiny_adapter(root / str(slot), model, slot, **config) for slot, config in configs]
        expected = list(map(logits_of, [model, *adapted]))
        assert all((each - expected[0]).abs().max() > 0.01 for each in expected[1:])
        return root, expected

    return save


def open_in_graphs(root, device, **options):
    """On a CPU, steps are padded as for the graphs that a GPU captures."""
    runner = open_runner(root / "model", GRAPHS, device=device, dtype="float32", **OPTIONS | options)
    runner.steps.graphs.shapes = GRAPHS
    return runner


def errors(runner, root, expected):
    """Of each row of `SCHEDULE`, relative to its logits."""
    for rank in getattr(runner, "runners", [runner]):
        for slot in (1, 2):
            rank.controls.load_adapter(slot, root / str(slot))
    rows = logits_on_a_schedule(runner, SEQUENCES, SCHEDULE, [Extras(slot) for slot in SLOTS])
    pairs = [(got, expected[SLOTS[sequence]][sequence, position]) for sequence, position, got in rows]
    return torch.stack([(got - wanted).norm() / wanted.norm() for got, wanted in pairs])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_mixed_batch_matches_peft(saved, family, device):
    root, expected = saved(family)
    assert errors(open_in_graphs(root, device), root, expected).max() < (1e-4 if device == "cpu" else 2e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_tensor_and_pipeline_parallel_ranks_match_peft(saved, family):
    root, expected = saved(family)
    sizes = ParallelSizes(tp=2, pp=2 if family in ("llama", "deepseek_v3", "granite") else 1)
    assert errors(Together(root / "model", sizes, **OPTIONS), root, expected).max() < 1e-4


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["gemma3", "qwen3_moe", "deepseek_v3", "qwen3_next"])
def test_adapters_over_fp8_weights_match_peft(saved, family, device):
    root, expected = saved(family, fp8=True)
    found = errors(runner := open_in_graphs(root, device), root, expected)
    if device == "cpu":
        assert found.max() < 1e-4
    else:  # a GPU rounds the activations to FP8 too, so ask only for logits much nearer to PEFT's than to the base's
        assert found.median() < 0.5 * errors(runner, root, [expected[0]] * 3).median()


@pytest.mark.parametrize("device", DEVICES)
def test_an_adapter_with_a_module_for_each_expert_matches_peft(saved, tmp_path, device):
    """The form that PEFT saves under `transformers` 4, and converts when it loads."""
    root, expected = saved("qwen3_moe")
    config, generator = json.loads((root / "model/config.json").read_text()), torch.Generator().manual_seed(0)
    hidden, width = config["hidden_size"], config["moe_intermediate_size"]
    projections = {"gate_proj": (width, hidden), "up_proj": (width, hidden), "down_proj": (hidden, width)}
    modules = {f"experts.{at}.{name}": shape for at in range(8) for name, shape in projections.items()}
    tensors = {
        f"base_model.model.model.layers.{layer}.mlp.{module}.lora_{side}.weight": torch.normal(
            0, 0.1, shape, generator=generator
        )
        for layer in range(config["num_hidden_layers"])
        for module, (outputs, inputs) in (modules | {"gate": (8, hidden)}).items()
        for side, shape in (("A", (5, inputs)), ("B", (outputs, 5)))
    }
    LoraConfig(r=5, lora_alpha=15, target_modules=[*projections, "gate"]).save_pretrained(tmp_path / "1")
    save_file(tensors, tmp_path / "1/adapter_model.safetensors")
    (tmp_path / "2").symlink_to(root / "2")
    oracle = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(root / "model"), tmp_path / "1")
    expected = [expected[0], logits_of(oracle), expected[2]]
    assert errors(open_in_graphs(root, device), tmp_path, expected).max() < (
        1e-4 if device == "cpu" else 2e-3
    )


def test_dp_ranks_adapt_all_but_the_router_and_the_routed_experts(saved, tmp_path):
    root, expected = saved("qwen3_next")
    worker = Together(root / "model", ParallelSizes(dp=2), dp_rank=1, **OPTIONS)
    with pytest.raises(RequestError, match=r"mlp\.(experts|gate).* with a dp size above 1"):
        worker.runners[0].controls.load_adapter(1, root / "1")
    for slot in "12":
        (tmp_path / slot).symlink_to(root / "2")
    assert errors(worker, tmp_path, [expected[0], expected[2], expected[2]]).max() < 1e-4


def test_the_slots_for_experts_keep_to_their_budget_or_their_flag(saved, monkeypatch):
    root, _ = saved("qwen3_moe")
    full, without = (open_in_graphs(root, "cpu", max_expert_adapter_rank=rank) for rank in (None, 0))
    for_experts = full._params.nbytes - without._params.nbytes
    monkeypatch.setattr("kvbaton.worker.lora.targets._EXPERT_BYTES", for_experts // 2)
    lowered = open_in_graphs(root, "cpu")
    assert lowered._params.nbytes - without._params.nbytes <= for_experts // 2
    lowered.controls.load_adapter(1, root / "2")
    for runner, limit in ((lowered, 3), (without, 0)):
        with pytest.raises(
            RequestError, match=f"of 4 in .*experts.* above --max-expert-adapter-rank {limit}"
        ):
            runner.controls.load_adapter(1, root / "1")


def test_tensors_for_a_vision_tower_that_runs_are_refused_by_name(tmp_path):
    model = save_tiny_vision_model(tmp_path / "model")
    save_tiny_adapter(tmp_path / "1", model, 0, target_modules=["q_proj"])
    with pytest.raises(RequestError, match=r"model\.vision_model\..* is not supported; supported: .*q_proj"):
        open_in_graphs(tmp_path, "cpu").controls.load_adapter(1, tmp_path / "1")


def test_fused_experts_that_the_config_does_not_name_are_refused(saved, tmp_path):
    root, _ = saved("qwen3_moe")
    (tmp_path / "adapter_model.safetensors").symlink_to(root / "1/adapter_model.safetensors")
    config = json.loads((root / "1/adapter_config.json").read_text()) | {"target_parameters": ["down_proj"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(RequestError, match=r"do not say which .*experts\.base_layer is for"):
        open_in_graphs(root, "cpu").controls.load_adapter(1, tmp_path)


def test_an_adapter_changes_the_layers_of_a_model_with_per_layer_embeddings(tmp_path):
    model = save_tiny_model(tmp_path / "model", "gemma4_text", **GEMMA4_EDGE)
    adapted = save_tiny_adapter(tmp_path / "1", model, 1, target_modules=["q_proj", "per_layer_input_gate"])
    runner = open_runner(tmp_path / "model", **OPTIONS)
    runner.controls.load_adapter(1, tmp_path / "1")
    driver = Driver(runner)
    driver.new_request(0, SEQUENCES[0], extras=Extras(adapter=1))
    found = runner.logits(driver.step({0: SEQUENCES[0]}))[0]
    torch.testing.assert_close(found, logits_of(adapted)[0, -1], atol=2e-4, rtol=0)


def test_gemma4s_router_cannot_be_adapted_with_data_parallelism(saved):
    root, _ = saved("gemma4")
    save_tiny_adapter(root / "router", root / "model", 1, target_modules=["router.proj"])
    worker = Together(root / "model", ParallelSizes(dp=2), **OPTIONS)
    with pytest.raises(RequestError, match="dp size above 1"):
        worker.runners[0].controls.load_adapter(1, root / "router")
