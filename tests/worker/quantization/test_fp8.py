"""FP8 weights and KV, against `transformers` on the same rounded numbers."""

import json
from itertools import product

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, FineGrainedFP8Config

from benchmarks.fp8_quality import emulate
from kvbaton import trainer
from kvbaton.checkpoint.quant_config import read_quant_configs
from kvbaton.cluster.desired_state import MEMORY_TAGS
from kvbaton.config.parallel import ParallelSizes
from kvbaton.errors import RequestError, StartupError
from kvbaton.worker.kernels.operands import BatchShape
from tests.tiny_fp8 import LAYOUTS, compressed, save_fp8
from tests.tiny_models import save_tiny_model, save_tiny_vision_model
from tests.worker.distributed.test_partition import FAMILIES
from tests.worker.distributed.together import Together
from tests.worker.runner.driving import Driver, check_logits, open_runner, random_tokens
from tests.worker.weights.test_weights import Fleet, gathered

DOWN, TOKENS = "model.layers.1.mlp.down_proj.weight", random_tokens(12)


def published(folder, layout, save=FAMILIES["llama"], skip="^$"):
    """An FP8 checkpoint, and the model that it stands for."""
    save(folder / "float")
    quantized = save_fp8(folder / "float", folder / "fp8", layout, skip)
    return quantized, AutoModelForCausalLM.from_pretrained(folder / "float")


def logits(runner):
    (driver := Driver(runner)).new_request(0, TOKENS)
    return runner.logits(driver.step({0: TOKENS}))[0].float().cpu()


@torch.no_grad()
def assert_computes(runner, model):
    torch.testing.assert_close(
        logits(runner), model(torch.tensor([TOKENS])).logits[0, -1], atol=1e-4, rtol=1e-4
    )


def held_in_fp8(runner):
    return {name for name, held in runner._params.named.items() if held.dtype == torch.float8_e4m3fn}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_published_layouts_stay_fp8_and_match(tmp_path, layout):
    folder, model = published(tmp_path, layout)
    assert_computes(runner := open_runner(folder), model)
    assert len(held_in_fp8(runner)) == 14


@pytest.mark.parametrize("tool", ["modelopt", "modelopt alone", "ministral"])
def test_other_spellings_of_a_scale_for_each_tensor_match(tmp_path, tool):
    folder, model = published(tmp_path, "tensors")
    tensors, config = (
        load_file(folder / "model.safetensors"),
        json.loads((folder / "config.json").read_text()),
    )
    modelopt = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    if tool == "ministral":
        names = (
            name.replace("weight_scale", "weight_scale_inv").replace("input_scale", "activation_scale")
            for name in tensors
        )
        tensors = dict(zip(names, tensors.values(), strict=True))
    else:
        tensors["model.layers.0.self_attn.k_proj.k_scale"] = torch.tensor(0.5)
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": modelopt}))
        config["quantization_config"] = modelopt if tool == "modelopt" else None
    save_file(tensors, folder / "other")
    (folder / "other").replace(folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    assert_computes(runner := open_runner(folder), model)
    assert len(held_in_fp8(runner)) == 14


def test_modelopt_stores_the_scales_of_channels_as_a_vector(tmp_path):
    folder, model = published(tmp_path, "channels")
    tensors = {name: each.squeeze().clone() for name, each in load_file(folder / "model.safetensors").items()}
    save_file(tensors, folder / "model.safetensors")
    override = json.dumps({"quantization_config": {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}})
    assert_computes(runner := open_runner(folder, config_override=override), model)
    assert len(held_in_fp8(runner)) == 14


def test_block_scales_mean_what_transformers_takes_them_to(tmp_path):
    sizes = {"hidden_size": 96, "intermediate_size": 192, "head_dim": 24}
    folder, _ = published(tmp_path, "blocks", lambda at: save_tiny_model(at, "qwen3", **sizes))
    dequantizing = FineGrainedFP8Config(weight_block_size=(24, 32), dequantize=True)
    assert_computes(
        open_runner(folder),
        AutoModelForCausalLM.from_pretrained(folder, dtype="float32", quantization_config=dequantizing),
    )


@pytest.mark.parametrize(
    "family", ["gemma3", "qwen3_5", "qwen3_moe", "fused experts", "deepseek_v3", "granite"]
)
def test_families_match_with_some_matrices_left_unquantized(tmp_path, family):
    folder, model = published(tmp_path, "blocks", FAMILIES[family], skip=r"in_proj_a|\.0\.self_attn\.k_proj")
    check_logits(runner := open_runner(folder), model, length=50)
    assert held_in_fp8(runner) and not any(".0.self_attn.k_proj" in name for name in held_in_fp8(runner))


def test_quantizing_at_load_gives_the_same_weights_to_any_ranks(tmp_path, monkeypatch):
    monkeypatch.setattr("kvbaton.worker.quantization.fp8._AT_ONCE", 1500)
    model = emulate(FAMILIES["llama"](tmp_path), "weights")
    unquantized, quantized = open_runner(tmp_path), open_runner(tmp_path, weight_dtype="fp8")
    check_logits(quantized, model)
    assert_computes(Together(tmp_path, ParallelSizes(tp=2, pp=2), weight_dtype="fp8"), model)
    assert (
        unquantized.fingerprint != quantized.fingerprint
        and quantized._params.nbytes < 0.5 * unquantized._params.nbytes
    )


def test_ranks_divide_whole_blocks_only(tmp_path):
    folder, model = published(
        tmp_path, "blocks", lambda at: save_tiny_model(at, "llama", intermediate_size=192)
    )
    assert_computes(Together(folder, ParallelSizes(tp=2)), model)
    with pytest.raises(StartupError, match=r"16 inputs of .*o_proj.* blocks of 32"):
        Together(folder, ParallelSizes(tp=4))


def test_a_vision_tower_stays_unquantized(tmp_path):
    save_tiny_vision_model(tmp_path)
    names = held_in_fp8(open_runner(tmp_path, weight_dtype="fp8"))
    assert len(names) == 14 and all("text_model" in name for name in names)


def test_fp8_kv_takes_a_byte_a_value_and_matches(tmp_path):
    model = FAMILIES["llama"](tmp_path)
    unquantized, quantized = (open_runner(tmp_path, kv_dtype=each) for each in ("auto", "fp8"))
    assert quantized.pool.page_bytes * 4 == unquantized.pool.page_bytes
    assert quantized.fingerprint["kv_dtype"] == "float8_e4m3fn"
    assert (logits(unquantized) - logits(quantized)).abs().max() > 0.02
    # A key that lies between two FP8 values may go either way.
    check_logits(quantized, emulate(model, "kv"), tolerance=0.02)


def save_with_kv_scales(folder, spelling="{0}_scale"):
    """Keys and values are rescaled in a way that the model undoes, so it must give what it gave before."""
    model = save_tiny_model(folder, "llama")
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    factors = {"q": 2.0**-11, "k": 2.0**11, "v": 2.0**-12, "o": 2.0**12}
    for layer, (part, factor) in product(range(2), factors.items()):
        block = f"model.layers.{layer}.self_attn."
        tensors[f"{block}{part}_proj.weight"] *= factor
        tensors |= {block + spelling.format(part): torch.tensor([factor])} if part in "kv" else {}
    save_file(tensors, folder / "model.safetensors")
    return model, tensors


@pytest.mark.parametrize(
    "spelling", ["{0}_scale", "{0}_proj.{0}_scale"], ids=["compressed-tensors", "modelopt"]
)
def test_stored_kv_scales_bring_large_keys_and_small_values_into_range(tmp_path, spelling):
    (model, tensors), block = save_with_kv_scales(tmp_path, spelling), "model.layers.1.self_attn."
    only_kv = {"quant_method": "compressed-tensors", "config_groups": {}, "kv_cache_scheme": {"num_bits": 8}}
    assert_computes(
        open_runner(tmp_path, config_override=json.dumps({"quantization_config": only_kv})), model
    )
    check_logits(open_runner(tmp_path, kv_dtype="fp8"), emulate(model, "kv"), length=50, tolerance=0.02)
    save_file(tensors | {block + spelling.format("v"): torch.zeros(1)}, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match=r"v_scale is 0\.0"):
        open_runner(tmp_path, kv_dtype="fp8")


def save_wide_experts(folder):
    """Every token takes all experts, so that rounding cannot change its route."""
    experts = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 144}
    return save_tiny_model(folder, "qwen3_moe", hidden_size=256, initializer_range=0.03, **experts)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("layout", "save", "tolerance"),
    [
        ("channels", FAMILIES["llama"], 0.5),
        ("blocks", FAMILIES["llama"], 0.5),
        ("blocks of 128", save_wide_experts, 0.3),
    ],
)
def test_fp8_in_graphs_stays_near_the_model(tmp_path, layout, save, tolerance):
    folder, model = published(tmp_path, layout, save)
    shapes = [BatchShape(1, 1, 1, 0), BatchShape(4, 4, 4, 0), BatchShape(128, 8, 4, 8)]
    check_logits(open_runner(folder, shapes, device="cuda", kv_dtype="fp8"), model, tolerance=tolerance)


def test_updates_are_quantized_or_taken_as_they_are(tmp_path):
    save_tiny_model(tmp_path / "first", "llama")
    runner, peer = (open_runner(tmp_path / "first", weight_dtype="fp8") for _ in range(2))
    controls, model = (
        runner.controls,
        emulate(save_tiny_model(tmp_path / "second", "llama", seed=1), "weights"),
    )
    trainer.send_weights(Fleet(runner), load_file(tmp_path / "second" / "model.safetensors"), version="1")
    assert_computes(runner, model)

    folder, model = published(tmp_path, "channels", lambda at: save_tiny_model(at, "llama", seed=2))
    controls.set_released(set(MEMORY_TAGS))
    controls.apply(controls.stage_folder(folder))
    controls.set_released(set())
    assert_computes(runner, model)

    staged = gathered(peer.controls, controls.read_weights(None))
    peer.controls.apply(staged)
    assert staged.complete and torch.equal(logits(peer), logits(runner))

    held = {name: trainer.read_weight(Fleet(runner), name) for name in (DOWN, f"{DOWN}_scale")}
    trainer.send_weights(Fleet(peer), {DOWN: torch.zeros(64, 112)}, version="2")
    assert not torch.equal(logits(peer), logits(runner))
    trainer.broadcast_weights(Fleet(peer), held, host="127.0.0.1", version="3")
    assert torch.equal(logits(peer), logits(runner))

    unquantized = open_runner(tmp_path / "first")
    unquantized.controls.apply(unquantized.controls.stage_folder(folder))
    assert_computes(unquantized, model)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({DOWN: torch.zeros(64, 112).to(torch.float8_e4m3fn)}, "must come together"),
        ({f"{DOWN}_scale": torch.ones(64, 1)}, "must come together"),
        ({DOWN: torch.zeros(64, 112), f"{DOWN}_scale": torch.ones(64, 1)}, "with FP8 values only"),
        ({f"{DOWN}_scale_inv": torch.ones(1, 1)}, "has no weight"),
        ({"model.norm.weight": torch.zeros(64).to(torch.float8_e4m3fn)}, "is not quantized"),
    ],
)
def test_an_update_that_parts_values_from_scales_is_refused(tmp_path, tensors, message):
    with pytest.raises(RequestError, match=message):
        trainer.send_weights(Fleet(open_runner(published(tmp_path, "fbgemm")[0])), tensors, version="1")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "hqq"}, "by hqq"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fp8 in e5m2"),
        ({"quant_method": "fp8", "weight_block_size": [128, 48]}, "power of two"),
        ({"quant_method": "fp8", "weight_block_size": 128}, "not valid"),
        (compressed("channel", type="int"), "to int8"),
        (compressed("group", group_size=32), "by group"),
        (compressed("channel") | {"transform_config": {"config_groups": {"u": {}}}}, "transforms"),
        ("fp8", "not valid"),
    ],
)
def test_other_quantizations_are_refused_by_name(config, message):
    with pytest.raises(StartupError, match=message):
        read_quant_configs({"quantization_config": config})


def test_a_checkpoint_that_contradicts_its_config_is_refused(tmp_path):
    folder, _ = published(tmp_path, "blocks")
    with pytest.raises(StartupError, match=r"scale_inv has shape \[3, 2\], but the config implies \[2, 2\]"):
        open_runner(
            folder,
            config_override=json.dumps(
                {"quantization_config": compressed("block", block_structure=[32, 32])}
            ),
        )
    with pytest.raises(StartupError, match="the config has no quantization_config"):
        open_runner(folder, config_override='{"quantization_config": null}')
    tensors = load_file(folder / "model.safetensors")
    save_file({name: tensors[name] for name in tensors if name != f"{DOWN}_scale_inv"}, folder / "other")
    (folder / "other").replace(folder / "model.safetensors")
    with pytest.raises(StartupError, match=f"has no {DOWN}_scale"):
        open_runner(folder)
