"""Tiny random models with recurrent layers, saved in the form in which their families are published."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from tests.tiny_models import TINY, random_model

_QWEN = TINY | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
}
_QWEN_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 48,
}
_QWEN3_5 = _QWEN | {
    "attn_output_gate": True,
    "mamba_ssm_dtype": "float32",
    "mlp_only_layers": [],
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [2, 1, 1],
    },
}
_TOWER = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "patch_size": 2,
    "out_hidden_size": 64,
    "num_position_embeddings": 4,
}
_GRANITE = TINY | {
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    "position_embedding_type": "nope",
    "mamba_n_heads": 8,
    "mamba_n_groups": 2,
    "mamba_d_state": 32,
    "intermediate_size": 32,
    "shared_intermediate_size": 48,
    "num_local_experts": 4,
    "embedding_multiplier": 3,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.4,
    "logits_scaling": 0.7,
}
_NEMOTRON = {name: value for name, value in TINY.items() if name != "num_hidden_layers"} | {
    "hybrid_override_pattern": "ME*-MM",
    "mamba_num_heads": 8,
    "mamba_head_dim": 16,
    "n_groups": 4,
    "ssm_state_size": 32,
    "n_routed_experts": 4,
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 48,
    "routed_scaling_factor": 2.5,
    # `transformers` clamps steps to this in prefill alone. The publisher's code uses it only to initialize.
    "time_step_min": 1e-9,
    "time_step_limit": [0.0, 1e308],
}
FAMILIES = {
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5 | _QWEN_EXPERTS,
    "qwen3_next": _QWEN | _QWEN_EXPERTS | {"mlp_only_layers": [1]},
    "granitemoehybrid": _GRANITE,
    "nemotron_h": _NEMOTRON,
}


def save_tiny(folder, family, *, seed=0, **changes):
    """Save a seeded model of one of `FAMILIES`, without a tokenizer, and return it in float32."""
    config = FAMILIES[family] | changes
    if family.startswith("qwen3_5"):
        whole = {"text_config": config, "vision_config": _TOWER}
        whole["tie_word_embeddings"] = config.get("tie_word_embeddings", False)
        model = random_model(AutoModelForImageTextToText, family, seed, **whole)
    else:
        model = random_model(AutoModelForCausalLM, family, seed, **config)
    generator = torch.Generator().manual_seed(seed)
    # Decays are slow and writes large, or a lost state would soon go unnoticed.
    ranges = {"A_log": (-6, -1), "conv1d.weight": (-1, 1), ".D": (0.5, 1.5)}
    for name, parameter in model.named_parameters():
        for suffix in filter(name.endswith, ranges):
            parameter.data.uniform_(*ranges[suffix], generator=generator)
    model.save_pretrained(folder)
    if family.startswith("qwen"):  # `transformers` drops the head that predicts further tokens
        path = Path(folder) / "model.safetensors"
        extra = {"mtp.fc.weight": torch.ones(64, 128), "mtp.layers.0.input_layernorm.weight": torch.ones(64)}
        save_file(
            {name: tensor.clone() for name, tensor in load_file(path).items()} | extra, path, {"format": "pt"}
        )
    return model
