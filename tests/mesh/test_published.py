"""Each text family, from its published config shrunk, through disaggregated workers against `transformers`."""

import json

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from benchmarks.fp8_quality import emulate
from tests.mesh.test_families import ask, check
from tests.tiny_models import random_model, save_tiny_model
from tests.worker.models.test_families import MODELS, save_gpt_oss_in_mxfp4
from tests.worker.models.test_published import shrunk
from tests.worker.quantization import test_fp8, test_mixed
from tests.worker.runner.driving import random_tokens

# What the config of `transformers` must be told, because it would not compute what the publisher's code does.
ORACLES = {
    "mistralai--Mixtral-8x7B-v0.1": {},
    "MiniMaxAI--MiniMax-M2.5": {"partial_rotary_factor": 0.5},
    "nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": {"time_step_min": 1e-9},
    "moonshotai--Kimi-K2.5": {"model_type": "deepseek_v3"},
    "openai--gpt-oss-20b": {},
    "google--gemma-4-26B-A4B": {},
    "nvidia--Gemma-4-31B-IT-NVFP4": {},
    "deepseek-ai--DeepSeek-V3.2": {},
    "zai-org--GLM-5-FP8": {},
}


@pytest.mark.parametrize("name", ORACLES)
async def test_logprobs_match_cold_and_on_a_prefix_hit(real, test_data, tmp_path, name):
    config = shrunk(test_data / "configs" / name, tmp_path)
    text = config.get("text_config", config)
    text.pop("quantization_config", None)
    text |= {
        field: most for field, most in (("index_topk", 40), ("first_k_dense_replace", 1)) if field in text
    }
    config.pop("quantization_config", None)
    (tmp_path / "hf_quant_config.json").unlink(missing_ok=True)
    text["num_hidden_layers"] = 6 if text.keys() & {"hybrid_override_pattern", "layer_types"} else 2
    text |= {"sliding_window": 40} if text.get("sliding_window") else {}
    fields = text | {"initializer_range": 0.05, "dtype": "float32", "pad_token_id": None} | ORACLES[name]
    fields.pop("torch_dtype", None)
    model = random_model(AutoModelForCausalLM, fields.pop("model_type"), **fields)
    for weight, gains in model.named_parameters():
        # Gemma 4 has no other scale on its scores, which would be chaotic.
        if "gemma-4" in name.lower() and "k_norm" in weight:
            gains.data /= len(gains) ** 0.5
    model.save_pretrained(tmp_path)
    if text is not config:
        tensors = load_file(path := tmp_path / "model.safetensors")
        save_file({f"language_model.{weight}": each.clone() for weight, each in tensors.items()}, path)
    (tmp_path / "config.json").write_text(json.dumps(config))
    await check_cold_and_on_a_hit(real, tmp_path, model)


@pytest.mark.parametrize("name", ["phi3", "ministral3", "gemma4 with shared KV"])
async def test_families_whose_published_configs_are_not_at_hand(real, tmp_path, name):
    family, config = MODELS[name]
    await check_cold_and_on_a_hit(real, tmp_path, save_tiny_model(tmp_path, family, **config))


async def test_gpt_oss_with_its_experts_in_mxfp4(real, tmp_path):
    await check_cold_and_on_a_hit(real, tmp_path, save_gpt_oss_in_mxfp4(tmp_path))


async def test_a_mix_of_nvfp4_and_fp8(real, tmp_path):
    await check_cold_and_on_a_hit(real, *test_mixed.published(tmp_path, test_mixed.NEMOTRON))
    assert {each.effective["weight_dtype"] for each in (await real.client.status()).workers} == {"nvfp4+fp8"}


async def test_experts_in_fp8_with_blocks_of_128(real, tmp_path):
    await check_cold_and_on_a_hit(
        real, *test_fp8.published(tmp_path, "blocks of 128", test_fp8.save_wide_experts)
    )
    assert {each.effective["weight_dtype"] for each in (await real.client.status()).workers} == {"fp8"}


async def test_an_fp8_kv_cache_with_stored_scales(real, tmp_path):
    model, _ = test_fp8.save_with_kv_scales(tmp_path)
    await check_cold_and_on_a_hit(real, tmp_path, emulate(model, "kv"), tolerance=0.02, kv_dtype="fp8")


async def check_cold_and_on_a_hit(real, folder, model, tolerance=1e-3, **flags):
    await real.serve(folder, "p1", "d1", api_server={"skip_tokenizer": True}, context_length=256, **flags)
    for prompt, cached in ((random_tokens(90), 0), (random_tokens(100), 80)):
        (answer,) = await real.client.generate_batch([ask(prompt, 4)])
        assert answer.cached_tokens == cached
        check(model, prompt, answer, tolerance)
    assert real.workers["d1"].report().load.pages_received
