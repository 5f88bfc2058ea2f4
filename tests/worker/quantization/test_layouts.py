"""Each 4-bit layout against its own library, whose results scripts/four_bit_samples.py has kept."""

import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

from kvbaton.checkpoint.quant_config import QuantConfig, read_quant_configs, with_side_files
from kvbaton.errors import StartupError
from kvbaton.worker.quantization.layouts import LAYOUTS
from kvbaton.worker.quantization.registry import linear_method
from tests.tiny_four_bit import compressed, gptq

SAMPLES = safe_open(Path(__file__).parent / "samples.safetensors", "pt")
CONFIGS = {name: json.loads(config) for name, config in sorted(SAMPLES.metadata().items())}
WEIGHT, AWQ = "layer.weight", {"quant_method": "awq", "bits": 4, "group_size": 128}
TWO_KINDS = {size: compressed(size)["config_groups"]["group_0"] for size in (32, 64)}


def read(config):
    (found,) = read_quant_configs({"quantization_config": config})
    return found


def sample(name, **changes):
    """The method, the stored tensors, and the library's weight."""
    own = [key for key in SAMPLES.offset_keys() if key.startswith(f"{name}/")]
    stored = {key.partition("/")[2]: SAMPLES.get_tensor(key).clone() for key in own}
    return (
        linear_method(read(CONFIGS[name] | changes), torch.device("cpu")),
        stored,
        stored.pop("dequantized"),
    )


@pytest.mark.parametrize("name", CONFIGS)
def test_a_weight_is_what_its_library_makes_of_it(name):
    method, stored, expected = sample(name)
    assert method.packed_shapes(stored) == {WEIGHT: expected.shape}
    # NVFP4's three factors may be multiplied in any order.
    last_bit = torch.finfo(expected.dtype).eps * (method.config.method == "nvfp4")
    torch.testing.assert_close(
        method.dequantize(WEIGHT, stored).to(expected.dtype), expected, atol=0, rtol=last_bit
    )


def test_every_layout_has_a_sample():
    assert {read(config).layout for config in CONFIGS.values()} == set(LAYOUTS)


@pytest.mark.parametrize(
    ("name", "changes", "damage", "message"),
    [
        ("awq 32", {"group_size": 64}, {}, r"scales has shape \[2, 32\], but the config implies \[1, 32\]"),
        ("awq 32", {}, {"qzeros": None}, "lack layer.qzeros"),
        ("awq 32", {}, {"qweight": torch.zeros(64, 4)}, "is torch.float32, but the config implies torch.int32"),
        ("gptq 32", AWQ | {"group_size": 32}, {}, "but the config implies"),
        ("gptq 32", {}, {"qweight": torch.zeros(3)}, "not in the gptq layout"),
        ("gptq 32", {"desc_act": False}, {}, "the config has no act-order"),
        ("gptq 32", {}, {"g_idx": torch.arange(96) % 2}, "not of 32 inputs"),
        ("compressed asymmetric 64", {}, {"weight_zero_point": None}, "lacks zero points"),
        ("compressed asymmetric 64", compressed(64), {}, "has zero points"),
        ("modelopt", {}, {"weight_scale": torch.ones(16, 9)}, "implies torch.float8"),
        ("modelopt", {}, {"weight_scale": torch.full((16, 9), -1).to(torch.float8_e4m3fn)}, "negative"),
        ("modelopt", {}, {"weight": torch.ones(16, 144).to(torch.float8_e4m3fn)}, "the config says NVFP4"),
    ],
)  # fmt: skip
def test_tensors_that_contradict_the_config_are_refused(name, changes, damage, message):
    method, stored, _ = sample(name, **changes)
    stored |= {f"layer.{end}": tensor for end, tensor in damage.items()}
    with pytest.raises(StartupError, match=message):
        method.dequantize(WEIGHT, {key: tensor for key, tensor in stored.items() if tensor is not None})


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "by bitsandbytes"),
        (AWQ | {"version": "gemv"}, "packed for gemv"),
        (AWQ | {"group_size": 24}, "groups of 24"),
        (gptq(128, bits=8), "to int8"),
        (gptq(128, checkpoint_format="marlin"), "packed as marlin"),
        (gptq(128, pack_dtype="int16"), "packed as int16"),
        (gptq(128, rotation="hadamard"), "with rotation"),
        (gptq(128, dynamic={"+:.*down.*": {"bits": 8}}), "with bits 8"),
        (gptq(128, dynamic={"-:(": {}}), "not valid"),
        (gptq(128, quant_method="auto-round", data_type="mx_fp"), "to mx_fp"),
        (gptq(128, quant_method="auto-round", extra_config={"up": {"group_size": 32}}), "up .* group_size 32"),
        (compressed(128, "int-quantized"), "stored as int-quantized"),
        (compressed(64, type="float"), "float4 in groups of 64"),
        (compressed(128) | {"config_groups": TWO_KINDS}, "2 kinds"),
        ({"quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ by modelopt"),
    ],
)  # fmt: skip
def test_other_kinds_are_refused_by_name(config, message):
    with pytest.raises(StartupError, match=message):
        read(config)


MODULES = {
    "q": "model.layers.1.self_attn.q_proj.weight",
    "down": "model.layers.1.mlp.down_proj.weight",
    "gate": "model.layers.1.mlp.gate_proj.weight",
    "experts": "model.layers.1.mlp.experts.down_proj",
    "head": "lm_head.weight",
}


@pytest.mark.parametrize(
    ("config", "covered"),
    [
        (AWQ | {"modules_to_not_convert": ["self_attn", "mlp.gate"]}, "down gate experts"),
        (AWQ | {"modules_to_not_convert": ["model.language_model.layers.1."]}, ""),
        (gptq(128, lm_head=True, dynamic={"-:.*attn.*": {}, "+:.*mlp.*": {"bits": 4}}), "down gate experts head"),
        (gptq(128, modules_in_block_to_quantize=[["self_attn.q_proj"], ["mlp.down_proj"]]), "q down"),
        (compressed(32, ignore=["lm_head", "re:.*self_attn.*", r"re:.*mlp\.(gate|up|down)_proj.*"]), "experts"),
        (compressed(32, ignore=["model.layers.1.mlp.gate"]), "q down gate experts head"),
        ({"quant_algo": "NVFP4", "ignore": ["lm_head", "model.layers.1.self_attn*"]}, "down gate experts"),
        ({"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}, "experts"),
        ({"quant_method": "fp8", "modules_to_not_convert": ["gate", "down_proj"]}, "q gate"),
    ],
)  # fmt: skip
def test_a_config_tells_which_modules_are_quantized(config, covered):
    assert [short for short, name in MODULES.items() if read(config).covers(name)] == covered.split()


@pytest.mark.parametrize(
    ("listed", "weight"),
    [
        ("backbone.layers.1.mixer.in_proj", "model.layers.1.mixer.in_proj.weight"),
        ("language_model.lm_head", "lm_head.weight"),
        ("model.layers.1.mlp.shared_experts.up_proj", "model.layers.1.mlp.shared_experts.up_proj.weight"),
    ],
)
def test_a_module_is_found_under_the_checkpoints_name_for_it(listed, weight):
    assert not read({"quant_algo": "NVFP4", "ignore": [listed]}).covers(weight)
    mixed = read({"quant_algo": "MIXED_PRECISION", "quantized_layers": {listed: {"quant_algo": "FP8"}}})
    assert [name for name in [weight, MODULES["q"]] if mixed.covers(name)] == [weight]


@pytest.mark.parametrize(
    ("file", "fields", "layout"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}, "modelopt"),
        ("hf_quant_config.json", {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}, ""),
        ("quantize_config.json", {"bits": 4, "group_size": 128}, "gptq"),
        ("quant_config.json", {"w_bit": 4, "q_group_size": 128, "version": "GEMM"}, "awq"),
    ],
)
def test_a_file_beside_the_config_counts_if_that_says_nothing(tmp_path, file, fields, layout):
    (tmp_path / file).write_text(json.dumps(fields))
    assert [each.layout for each in read_quant_configs(with_side_files({}, tmp_path))] == layout.split()
    nested = {"text_config": {"quantization_config": compressed(32)}}
    assert read_quant_configs(with_side_files(nested, tmp_path))[0].layout == "compressed-int4"


@pytest.mark.parametrize(
    ("config", "error"),
    [
        (QuantConfig("int4"), 0.11),
        (QuantConfig("int4", group_size=32, symmetric=True), 0.11),
        (QuantConfig("mxfp4", group_size=32), 0.13),
        (QuantConfig("nvfp4", group_size=16), 0.11),
    ],
)
def test_rounding_loses_no_more_than_four_bits_must(monkeypatch, config, error):
    monkeypatch.setattr("kvbaton.worker.quantization.packing._AT_ONCE", 2000)
    method = linear_method(config, torch.device("cpu"))
    weight = torch.randn(2, 9, 300, generator=torch.manual_seed(0)) * torch.logspace(-4, 2, 9)[:, None]
    weight[1, 3] = 0
    held = method.from_update("", weight)
    assert {name: each.shape for name, each in held.items()} == method.held_shapes("", weight.shape)
    got = method.packing.dequantize(held, 300)
    assert not got[1, 3].any() and ((got - weight).norm(dim=2) / weight.norm(dim=2)).nanmean() < error
