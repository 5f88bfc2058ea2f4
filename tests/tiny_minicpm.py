"""A tiny MiniCPM4, and its oracle: Granite, which has the same multipliers, with InfLLM-v2 written query by query."""

import json
import math

import torch
from transformers import AttentionInterface, AutoModelForCausalLM

from tests.tiny_models import TINY, random_model

SPARSE = {
    "kernel_size": 8,
    "kernel_stride": 4,
    "block_size": 16,
    "window_size": 16,
    "topk": 3,
    "dense_len": 70,
}


def kept_blocks(queries, keys, sparse):
    """queries: [heads of one group, dim]. keys: [tokens seen, dim]."""
    seen, size, stride, block = (
        len(keys),
        sparse["kernel_size"],
        sparse["kernel_stride"],
        sparse["block_size"],
    )
    own, local = (seen - 1) // block, sparse["window_size"] // block
    if seen < sparse["dense_len"] or own < sparse["topk"] + local:
        return list(range(own + 1))
    fine, coarse = (
        (queries @ keys.unfold(0, size * times, stride * times).mean(-1).T / math.sqrt(keys.shape[1]))
        .double()
        .exp()
        for times in (1, 4)
    )
    shares = (fine / coarse.sum(1, keepdim=True)).sum(0).tolist()
    scores = [
        math.inf if at < 1 or at >= own - local else max(shares[max(0, 4 * at - 1) : 4 * at + 4])
        for at in range(own + 1)
    ]
    return sorted(sorted(range(own + 1), key=lambda at: -scores[at])[: sparse["topk"] + local])


def sparse_attention(module, query, key, value, *_, **__):
    sparse, out = module.config.sparse, torch.empty_like(query[0])
    group = query.shape[1] // key.shape[1]
    for head in range(key.shape[1]):
        heads = slice(head * group, (head + 1) * group)
        for at in range(query.shape[2]):
            blocks = kept_blocks(query[0, heads, at], key[0, head, : at + 1], sparse)
            seen = [each for each in range(at + 1) if each // sparse["block_size"] in blocks]
            weights = (query[0, heads, at] @ key[0, head, seen].T / math.sqrt(key.shape[3])).softmax(-1)
            out[heads, at] = weights @ value[0, head, seen]
    return out.transpose(0, 1)[None], None


def save_tiny_minicpm(folder, sparse=SPARSE):
    multipliers = {
        "embedding_multiplier": 12,
        "residual_multiplier": 1.4 / math.sqrt(2),
        "logits_scaling": 64 / 16,
    }
    model = random_model(
        AutoModelForCausalLM, "granite", **TINY, **multipliers, attention_multiplier=16**-0.5
    )
    model.save_pretrained(folder)
    config = TINY | {
        "architectures": ["MiniCPMForCausalLM"],
        "tie_word_embeddings": False,
        "sparse_config": sparse,
    }
    config |= {"scale_emb": 12, "scale_depth": 1.4, "dim_model_base": 16, "rope_theta": 10000.0}
    (folder / "config.json").write_text(json.dumps(config))
    if sparse:
        AttentionInterface.register("by-query", sparse_attention)
        model.config.sparse, model.config._attn_implementation = sparse, "by-query"
    return model
