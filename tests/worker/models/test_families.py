"""Each family against `transformers`, on every path that a sequence can take through the runner."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from kvbaton.errors import StartupError
from kvbaton.worker.kernels.operands import BatchShape
from tests.tiny_models import TINY, random_model, save_tiny_model
from tests.worker.runner.driving import DEVICES, check_logits, open_runner, pad_steps

SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA = {
    "num_hidden_layers": 5,
    "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
    "sliding_window": 21,
    "query_pre_attn_scalar": 24,
    "rope_scaling": {"rope_type": "linear", "factor": 2.0},
}
MOE = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
DEEPSEEK = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 40,
    "q_lora_rank": 48,
    "head_dim": 8,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 12,
    "v_head_dim": 20,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 24,
    "n_routed_experts": 12,
    "n_group": 3,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "rms_norm_eps": 1e-3,
}
YARN = {
    "rope_type": "yarn",
    "factor": 8.0,
    "original_max_position_embeddings": 64,
    "mscale": 0.7,
    "mscale_all_dim": 1.0,
}
PLAINER = {
    "q_lora_rank": None,
    "rope_interleave": False,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": False,
}
INDEXED = DEEPSEEK | {"index_topk": 24, "index_n_heads": 24, "index_head_dim": 16}
SHARING = {"num_hidden_layers": 4, "indexer_types": ["full", "shared", "full", "shared"]}
GLM = {name: value for name, value in DEEPSEEK.items() if "head" not in name and "lora" not in name}
MIXTRAL = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 24}
HALF_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}}
PHI = HALF_ROPE | {"sliding_window": 21, "pad_token_id": 0}
GROWING = YARN | {"original_max_position_embeddings": 16, "factor": 32.0, "llama_4_scaling_beta": 0.5}
GPT_OSS = MIXTRAL | {
    "sliding_window": 21,
    "initializer_range": 0.3,
    "rope_parameters": YARN | {"truncate": False},
}
GEMMA4 = {name: GEMMA[name] for name in ("num_hidden_layers", "layer_types", "sliding_window")}
GEMMA4 |= {"global_head_dim": 32, "final_logit_softcapping": 3.0, "hidden_size_per_layer_input": 0}
GEMMA4_MOE = GEMMA4 | {
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 24,
}
GEMMA4_MOE |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_EDGE = GEMMA4 | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": TINY["vocab_size"]}
GEMMA4_EDGE |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
MODELS = {
    "gpt_oss": ("gpt_oss", GPT_OSS),
    "gemma4 with experts": ("gemma4_text", GEMMA4_MOE),
    "gemma4 with shared KV": ("gemma4_text", GEMMA4_EDGE),
    "mixtral": ("mixtral", MIXTRAL),
    "mixtral fused": ("mixtral", MIXTRAL | {"fused": True, "sliding_window": 21}),
    "ministral3": ("ministral3", {"rope_parameters": GROWING | {"rope_theta": 100.0}}),
    "phi3": ("phi3", PHI),
    "glm4_moe": ("glm4_moe", GLM | {"attention_bias": True, "use_qk_norm": True}),
    "glm4_moe_lite": ("glm4_moe_lite", DEEPSEEK),
    "minimax_m2": ("minimax_m2", MIXTRAL | HALF_ROPE),
    "deepseek_v32": ("deepseek_v32", INDEXED | {"rope_parameters": YARN}),
    "glm_moe_dsa with shared indexers": ("glm_moe_dsa", INDEXED | SHARING),
    "mistral": ("mistral", {"sliding_window": 21}),
    "mistral without a window": ("mistral", {"sliding_window": None}),
    "qwen2 with sliding layers": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    ),
    "gemma3": ("gemma3_text", GEMMA),
    "qwen3_moe": ("qwen3_moe", MOE | {"norm_topk_prob": True}),
    "qwen3_moe fused, with a dense layer": ("qwen3_moe", MOE | {"mlp_only_layers": [0], "fused": True}),
    "deepseek_v3": ("deepseek_v3", DEEPSEEK | {"rope_parameters": YARN}),
    "deepseek_v3 with plain queries": ("deepseek_v3", DEEPSEEK | PLAINER | {"n_shared_experts": 2}),
}


@pytest.mark.parametrize("name", MODELS)
def test_logits_match_transformers(tmp_path, name):
    family, config = MODELS[name]
    model = save_tiny_model(tmp_path, family, **config)
    runner = open_runner(tmp_path)
    pad_steps(runner)
    check_logits(runner, model, length=75)


def test_mistral_with_layer_types_is_ministral(tmp_path):
    model = save_tiny_model(tmp_path, "ministral", sliding_window=21, layer_types=[FULL, SLIDING])
    renamed = {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
    check_logits(open_runner(tmp_path, config_override=json.dumps(renamed)), model)


def test_mistral3_is_served_from_a_checkpoint_with_a_vision_tower(tmp_path):
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = TINY | {"model_type": "ministral3", "rope_parameters": GROWING | {"rope_theta": 100.0}}
    # Its class ties the head unless the config says otherwise, and Mistral Small's has a head of its own.
    model = random_model(
        AutoModelForImageTextToText,
        "mistral3",
        text_config=text,
        vision_config=tower,
        tie_word_embeddings=False,
    )
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["tie_word_embeddings"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    check_logits(open_runner(tmp_path), model, length=75)


@pytest.mark.parametrize("spelling", ["longrope", "su"])
def test_phi3_reads_longrope_as_it_is_published(tmp_path, spelling):
    factors = {"type": "longrope", "short_factor": [1.5] * 6, "long_factor": list(range(2, 8))}
    published = {
        "rope_scaling": factors,
        "original_max_position_embeddings": 64,
        "partial_rotary_factor": 0.75,
    }
    model = save_tiny_model(tmp_path, "phi3", pad_token_id=0, **published)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["rope_parameters"]
    factors["type"] = spelling
    (tmp_path / "config.json").write_text(json.dumps(config | published))
    check_logits(open_runner(tmp_path, context_length=64), model, length=64)
    check_logits(open_runner(tmp_path), model)


def test_gemma3_is_served_from_a_checkpoint_with_a_vision_tower(tmp_path):
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = random_model(AutoModelForImageTextToText, "gemma3", text_config=TINY | GEMMA, vision_config=tower)
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["text_config"]["rope_parameters"]
    config["text_config"]["rope_scaling"] = GEMMA["rope_scaling"]  # as published
    (tmp_path / "config.json").write_text(json.dumps(config))
    check_logits(open_runner(tmp_path), model)


@pytest.mark.parametrize(("context_length", "groups"), [(22, 1), (21, 0)])
def test_a_window_that_covers_the_context_is_full_attention(tmp_path, context_length, groups):
    save_tiny_model(tmp_path, "mistral", sliding_window=21)
    kv_spec = open_runner(tmp_path, context_length=context_length).kv_spec
    assert (kv_spec.window_groups, kv_spec.full) == (groups, not groups)


def test_longrope_takes_its_factors_from_the_context_length(tmp_path):
    factors = {
        "short_factor": [1.5] * 8,
        "long_factor": list(range(2, 10)),
        "original_max_position_embeddings": 64,
    }
    model = save_tiny_model(tmp_path, "llama", rope_parameters={"rope_type": "longrope"} | factors)
    short, long = open_runner(tmp_path, context_length=64), open_runner(tmp_path)
    check_logits(short, model, length=64)
    check_logits(long, model)
    assert short.pool.layout() != long.pool.layout()


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("qwen3_moe", {"num_experts_per_tok": 7}, "num_experts_per_tok"),
        ("deepseek_v3", {"n_group": 5}, "n_group"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
    ],
)
def test_what_a_family_cannot_do_is_refused_by_name(tmp_path, name, changes, named):
    family, config = MODELS[name]
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family} | TINY | config | changes))
    with pytest.raises(StartupError, match=named):
        open_runner(tmp_path, random_weights=True)


@pytest.mark.parametrize("name", ["gemma3", "qwen3_moe", "deepseek_v3", "gpt_oss", "gemma4 with experts"])
def test_weights_read_back_and_update_as_the_checkpoint_has_them(tmp_path, name):
    family, config = MODELS[name]
    save_tiny_model(tmp_path / "old", family, **config)
    model = save_tiny_model(tmp_path / "new", family, seed=1, **config)
    runner = open_runner(tmp_path / "old")
    runner.controls.apply(runner.controls.stage_folder(tmp_path / "new"))
    stored = load_file(tmp_path / "new" / "model.safetensors")
    read = {part.info.name: part.data for part in runner.controls.read_weights(None)}
    assert read == {name: tensor.numpy().tobytes() for name, tensor in stored.items()}
    check_logits(runner, model, length=50)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gemma3", "deepseek_v3"])
def test_graphs_match_transformers(tmp_path, name):
    """In float32, where no near tie sends a token to other experts than the oracle's."""
    family, config = MODELS[name]
    model = save_tiny_model(tmp_path, family, **config)
    shapes = [BatchShape(4, 4, 4, 0), BatchShape(128, 8, 4, 8)]
    check_logits(open_runner(tmp_path, shapes, device="cuda", dtype="float32"), model, tolerance=1e-3)


def save_gpt_oss_in_mxfp4(folder):
    """The model that it returns has what `transformers` makes of the same bytes."""
    model = save_tiny_model(folder, "gpt_oss", **GPT_OSS | {"intermediate_size": 64})
    path = folder / "model.safetensors"
    tensors = {name: each.clone() for name, each in load_file(path).items()}
    random = torch.Generator().manual_seed(0)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), generator=random, dtype=torch.uint8)
        scales = torch.randint(122, 126, blocks.shape[:3], generator=random, dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        model.get_parameter(name).data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save_file(tensors, path)
    published = {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | published))
    return model


@pytest.mark.parametrize("device", DEVICES)
def test_gpt_oss_keeps_its_published_mxfp4_experts(tmp_path, device):
    model = save_gpt_oss_in_mxfp4(tmp_path)
    runner = open_runner(tmp_path, device=device, dtype="float32")
    runner.controls.apply(runner.controls.stage_folder(tmp_path))
    assert len(runner._params.quantized) == 4
    check_logits(runner, model, length=50, tolerance=5e-3)


@pytest.mark.parametrize("name", ["gpt_oss", "gemma4 with experts", "ministral3"])
def test_a_config_without_rope_settings_has_those_of_its_class(tmp_path, name):
    family, config = MODELS[name]
    model = save_tiny_model(tmp_path, family, **config | {"rope_parameters": None})
    saved = json.loads((tmp_path / "config.json").read_text())
    del saved["rope_parameters"]
    (tmp_path / "config.json").write_text(json.dumps(saved))
    check_logits(open_runner(tmp_path), model, length=40)
