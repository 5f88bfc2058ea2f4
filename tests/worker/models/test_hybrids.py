"""The families with recurrent layers against `transformers`."""

import json
from functools import partial

import pytest
import torch
from safetensors.torch import save_file

from kvbaton.errors import StartupError
from tests.tiny_hybrids import FAMILIES, save_tiny
from tests.worker.runner.driving import Driver, check_logits, open_runner, pad_steps, random_tokens

MODELS = {family: (family, {}) for family in FAMILIES} | {
    "granite with rope and biases, without experts": (
        "granitemoehybrid",
        {"position_embedding_type": "rope", "num_local_experts": 0, "num_experts_per_tok": 0}
        | {"mamba_proj_bias": True, "mamba_conv_bias": False, "mamba_d_conv": 3, "tie_word_embeddings": True},
    ),
    "granite without attention": ("granitemoehybrid", {"layer_types": ["mamba"] * 3}),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folders = {family: tmp_path_factory.mktemp(family) for family in FAMILIES}
    return {family: (folder, save_tiny(folder, family)) for family, folder in folders.items()}


@pytest.mark.parametrize("name", MODELS)
def test_logits_match_transformers(tmp_path, name):
    family, changes = MODELS[name]
    model = save_tiny(tmp_path, family, **changes)
    runner = open_runner(tmp_path)
    check_logits(runner, partial(model, use_cache=False))  # its cache needs an attention layer
    if name == "qwen3_5":
        pad_steps(runner)
        check_logits(runner, model)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_tiny_models_remember(saved, family):
    """Or the tests that use them would pass with a state that was lost on the way."""
    runner, tokens = open_runner(saved[family][0]), random_tokens(100)
    driver = Driver(runner)
    for slot in range(2):
        driver.new_request(slot, tokens)
    runner.logits(driver.step({0: tokens[:50], 1: tokens[:50]}))
    runner.pool.tensor[list(driver.hybrid_pages[1].values())] = 0
    kept, lost = runner.logits(driver.step({0: tokens[50:], 1: tokens[50:]}))
    assert (kept - lost).abs().max() > 0.05


def test_qwen3_5_loads_with_fused_experts(saved, tmp_path):
    """As it is published; `transformers` saves a tensor for each expert."""
    folder, model = saved["qwen3_5_moe"]
    weights = model.state_dict()
    assert "model.language_model.layers.0.mlp.experts.gate_up_proj" in weights
    save_file(weights, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_bytes((folder / "config.json").read_bytes())
    runner, tokens = open_runner(tmp_path), random_tokens(20)
    driver = Driver(runner)
    driver.new_request(0, tokens)
    expected = model(torch.tensor([tokens])).logits[:, -1]
    torch.testing.assert_close(runner.logits(driver.step({0: tokens})), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "field", "value"),
    [
        ("qwen3_next", "linear_num_value_heads", 3),
        ("qwen3_next", "linear_key_head_dim", 48),
        ("qwen3_next", "linear_value_head_dim", 8),
        ("qwen3_next", "linear_conv_kernel_dim", 1),
        ("qwen3_5", "attn_output_gate", False),
        ("qwen3_5", "output_gate_type", "sigmoid"),
        ("qwen3_5", "mamba_ssm_dtype", "bfloat16"),
        ("qwen3_5_moe", "mlp_only_layers", [0]),
        ("granitemoehybrid", "time_step_limit", [0.001, 100.0]),
        ("granitemoehybrid", "normalization_function", "layernorm"),
        ("granitemoehybrid", "logits_scaling", 0),
    ],
)
def test_what_is_not_supported_is_refused_by_name(saved, family, field, value):
    change = {"text_config": {field: value}} if family.startswith("qwen3_5") else {field: value}
    with pytest.raises(StartupError, match=f"the config's {field} "):
        open_runner(saved[family][0], config_override=json.dumps(change))
