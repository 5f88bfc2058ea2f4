"""Each family against `transformers`, on every path that a sequence can take through the runner."""

import pytest

from tests.tiny_models import save_tiny_model
from tests.worker.runner.driving import check_logits, open_runner, pad_steps

SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA = {
    "num_hidden_layers": 5,
    "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
    "sliding_window": 21,
    "query_pre_attn_scalar": 24,
    "rope_scaling": {"rope_type": "linear", "factor": 2.0},
}
MOE = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
MODELS = {
    "mistral": ("mistral", {"sliding_window": 21}),
    "mistral without a window": ("mistral", {"sliding_window": None}),
    "qwen2 with sliding layers": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    ),
    "gemma3": ("gemma3_text", GEMMA),
    "qwen3_moe": ("qwen3_moe", MOE | {"norm_topk_prob": True}),
    "qwen3_moe fused, with a dense layer": ("qwen3_moe", MOE | {"mlp_only_layers": [0], "fused": True}),
}


@pytest.mark.parametrize("name", MODELS)
def test_logits_match_transformers(tmp_path, name):
    family, config = MODELS[name]
    model = save_tiny_model(tmp_path, family, **config)
    runner = open_runner(tmp_path)
    check_logits(runner, model)
    pad_steps(runner)
    check_logits(runner, model)
