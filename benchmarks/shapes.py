"""Model folders with the shapes of real models and no weights, for `--random-weights`."""

import json
from itertools import count, islice, product
from pathlib import Path
from string import ascii_lowercase
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_QWEN3 = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
    "rms_norm_eps": 1e-6,
}


def _qwen3_5(layers: int) -> dict[str, Any]:
    return {
        "architectures": ["Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_text",
        "num_hidden_layers": layers,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * (layers // 4),
        "mtp_num_hidden_layers": 1,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "vocab_size": 248320,
        "max_position_embeddings": 262144,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
        "rms_norm_eps": 1e-6,
    }


SHAPES: dict[str, dict[str, Any]] = {
    "qwen3-8b": _QWEN3
    | {"num_hidden_layers": 36, "hidden_size": 4096, "num_attention_heads": 32, "intermediate_size": 12288},
    "qwen3-32b": _QWEN3
    | {"num_hidden_layers": 64, "hidden_size": 5120, "num_attention_heads": 64, "intermediate_size": 25600},
    "qwen3-0.6b": _QWEN3
    | {"num_hidden_layers": 28, "hidden_size": 1024, "num_attention_heads": 16, "intermediate_size": 3072}
    | {"tie_word_embeddings": True},
    # No real model: for runs on a CPU. Its wide initial weights let any wrong KV change the output.
    "tiny": _QWEN3
    | {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 128}
    | {"num_key_value_heads": 2, "head_dim": 16, "vocab_size": 1024, "initializer_range": 0.1},
    # No real model either: deep and yet light enough for long prompts on a CPU.
    "slim": _QWEN3
    | {"num_hidden_layers": 16, "hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 384}
    | {"num_key_value_heads": 1, "head_dim": 32, "vocab_size": 1024},
    "qwen3-30b-a3b": _QWEN3
    | {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "num_key_value_heads": 4}
    | {"num_hidden_layers": 48, "hidden_size": 2048, "num_attention_heads": 32, "intermediate_size": 6144}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
    "qwen3.5-9b": _qwen3_5(32) | {"hidden_size": 4096, "intermediate_size": 12288},
    "qwen3.5-27b": _qwen3_5(64)
    | {
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_attention_heads": 24,
        "linear_num_value_heads": 48,
    },
    "qwen3.5-35b-a3b": _qwen3_5(40)
    | {"architectures": ["Qwen3_5MoeForCausalLM"], "model_type": "qwen3_5_moe_text", "hidden_size": 2048}
    | {"num_key_value_heads": 2, "num_experts": 256, "num_experts_per_tok": 8}
    | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
    # DeepSeek-V3's architecture at a size that fits one GPU. The published context is only 8,192 tokens.
    "moonlight-16b-a3b": {
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "deepseek_v3",
        "num_hidden_layers": 27,
        "hidden_size": 2048,
        "hidden_act": "silu",
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "q_lora_rank": None,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "intermediate_size": 11264,
        "first_k_dense_replace": 1,
        "moe_layer_freq": 1,
        "moe_intermediate_size": 1408,
        "n_routed_experts": 64,
        "n_shared_experts": 2,
        "num_experts_per_tok": 6,
        "n_group": 1,
        "topk_group": 1,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.446,
        "num_nextn_predict_layers": 0,
        "vocab_size": 163840,
        "max_position_embeddings": 40960,
        "rope_theta": 5e4,
        "rms_norm_eps": 1e-5,
    },
    "gemma-3-12b": {
        "architectures": ["Gemma3ForCausalLM"],
        "model_type": "gemma3_text",
        "num_hidden_layers": 48,
        "hidden_size": 3840,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 256,
        "intermediate_size": 15360,
        "sliding_window": 1024,
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "tie_word_embeddings": True,
    },
    "gemma-4-26b-a4b": {
        "architectures": ["Gemma4ForCausalLM"],
        "model_type": "gemma4_text",
        "num_hidden_layers": 30,
        "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 5,
        "hidden_size": 2816,
        "hidden_size_per_layer_input": 0,
        "hidden_activation": "gelu_pytorch_tanh",
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_global_key_value_heads": 2,
        "head_dim": 256,
        "global_head_dim": 512,
        "attention_k_eq_v": True,
        "intermediate_size": 2112,
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
        "sliding_window": 1024,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
        },
        "final_logit_softcapping": 30.0,
        "vocab_size": 262144,
        "max_position_embeddings": 262144,
        "tie_word_embeddings": True,
    },
    "gpt-oss-20b": {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "num_hidden_layers": 24,
        "layer_types": ["sliding_attention", "full_attention"] * 12,
        "hidden_size": 2880,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "intermediate_size": 2880,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "swiglu_limit": 7.0,
        "sliding_window": 128,
        "vocab_size": 201088,
        "max_position_embeddings": 131072,
        "rope_theta": 150000,
        "rope_scaling": {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
        | {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False},
        "quantization_config": {
            "quant_method": "mxfp4",
            "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"],
        },
    },
    "llama-3.1-8b": {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "intermediate_size": 14336,
        "vocab_size": 128256,
        "max_position_embeddings": 131072,
        "rope_theta": 5e5,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
        "rms_norm_eps": 1e-5,
    },
}
DENSE_SHAPES = [name for name, config in SHAPES.items() if config["model_type"] in ("llama", "qwen3")]
_CHAT_TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}: {{ m.content }}\n{% endfor %}<|turn|>assistant:"
)


def write_config(folder: Path, shape: str, layers: int | None = None, **changes: Any) -> None:
    """With `layers`, the model has only its first so many."""
    folder.mkdir(parents=True, exist_ok=True)
    config: dict[str, Any] = SHAPES[shape] | changes
    config |= {"num_hidden_layers": layers} if layers else {}
    if "layer_types" in config:
        config["layer_types"] = config["layer_types"][:layers]
    size = config["vocab_size"]
    # The end token is an ordinary word: a special one would decode to nothing.
    defaults = {
        "dtype": "bfloat16",
        "tie_word_embeddings": False,
        "bos_token_id": None,
        "eos_token_id": size - 1,
    }
    defaults["transformers_version"] = "5.0.0"  # without it, transformers warns of an old tokenizer bug
    (folder / "config.json").write_text(json.dumps(defaults | config, indent=2))


def write_model(folder: Path, shape: str, layers: int | None = None, **changes: Any) -> None:
    """Write the config, and a tokenizer in which every id but the last decodes to some ASCII text."""
    folder = Path(folder)
    write_config(folder, shape, layers, **changes)
    _tokenizer((SHAPES[shape] | changes)["vocab_size"]).save(str(folder / "tokenizer.json"))
    options = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": _CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(options, indent=2))


def write_weights(folder: Path) -> None:
    """For the config there, a file for each layer. All matrices are cut from one run of random values."""
    import torch
    from safetensors.torch import save_file
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        weights = dict(
            AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).named_parameters()
        )
    values = (0.02 * torch.randn(1 << 20)).bfloat16()
    files = {name: f"model-{''.join(filter(str.isdigit, name)) or 'rest'}.safetensors" for name in weights}

    def filled(like: torch.Tensor) -> torch.Tensor:
        return (
            values.repeat(like.numel() // len(values) + 1)[: like.numel()]
            .view(like.shape)
            .add_(like.ndim == 1)
        )

    for file in set(files.values()):
        save_file(
            {name: filled(each) for name, each in weights.items() if files[name] == file}, folder / file
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def write_draft(folder: Path, model: Path) -> None:
    """The config of an EAGLE-3 draft model for this model, with the 32,000 tokens of published draft vocabularies."""
    target = json.loads((model / "config.json").read_text())
    kept = {
        name: value for name, value in target.items() if name in _QWEN3 or name.endswith(("_size", "_heads"))
    }
    own = {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama", "num_hidden_layers": 1}
    own["draft_vocab_size"] = min(32000, target["vocab_size"])
    (folder / "config.json").write_text(json.dumps(kept | own, indent=2))


def _tokenizer(size: int) -> Tokenizer:
    """Byte-level BPE, as the real ones are: printable characters, " a", " b", ... " aa" ..., and a special token."""
    space, newline = "\u0120", "\u010a"  # as byte-level vocabularies spell them
    characters = [space, newline, *map(chr, range(33, 127))]
    spellings = (letters for length in count(1) for letters in product(ascii_lowercase, repeat=length))
    words = [space + "".join(letters) for letters in islice(spellings, size - len(characters) - 1)]
    vocabulary = {token: index for index, token in enumerate(characters + words)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [(word[:-1], word[-1]) for word in words]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|turn|>"])
    return tokenizer
