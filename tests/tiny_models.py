"""Tiny random models of each family, saved as real checkpoints."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM

TINY = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 112,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def save_tiny_model(folder, family, *, seed=0, max_shard_size="50GB", **config):
    """Save a seeded model of "llama", "qwen2" or "qwen3", without a tokenizer, and return it in float32."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **copy.deepcopy(TINY | config)))
        # They start as ones and zeros, which would hide a norm or a bias that is left out.
        for name, parameter in model.named_parameters():
            if name.endswith("norm.weight"):
                parameter.uniform_(0.5, 1.5)
            elif name.endswith("bias"):
                parameter.normal_(0, 0.1)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    return model.eval()
