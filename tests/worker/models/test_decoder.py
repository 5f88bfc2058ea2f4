import pytest
import torch

from tests.tiny_models import save_tiny_model
from tests.worker.runner.driving import logits_on_a_schedule, open_runner, random_tokens

TRAINED = {"original_max_position_embeddings": 128}
LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
MODELS = {
    "llama": ("llama", {}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama tied": ("llama", {"tie_word_embeddings": True}),
    "llama sharded": ("llama", {"max_shard_size": "50KB"}),
    "qwen2": ("qwen2", {"num_attention_heads": 7, "num_key_value_heads": 1}),
    "qwen3": ("qwen3", {"head_dim": 24, "num_attention_heads": 6}),
    "qwen3 with biases": ("qwen3", {"attention_bias": True}),
    "linear rope": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "dynamic rope": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
    "llama3 rope": ("llama", {"rope_parameters": LLAMA3 | TRAINED}),
    "yarn rope": ("qwen3", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0} | TRAINED}),
}
# Whole prompts, chunks that end before, on and after a page's end, mixed batches, and decode.
SCHEDULE = [{0: 290}, {1: 15, 2: 16}, {0: 1, 3: 1, 1: 2, 2: 150}, {0: 1, 1: 1, 2: 1, 3: 1}, {2: 1}]


@pytest.mark.parametrize("name", MODELS)
def test_logits_match_transformers(tmp_path, name):
    family, config = MODELS[name]
    model = save_tiny_model(tmp_path, family, **config)
    sequences = [random_tokens(300, seed) for seed in range(4)]
    with torch.no_grad():
        expected = model(torch.tensor(sequences)).logits
    for slot, position, logits in logits_on_a_schedule(open_runner(tmp_path), sequences, SCHEDULE):
        torch.testing.assert_close(logits, expected[slot, position], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("page_size", [1, 256])
def test_page_size_does_not_change_logits(tmp_path, page_size):
    model = save_tiny_model(tmp_path, "llama")
    sequences = [random_tokens(300, seed) for seed in range(4)]
    with torch.no_grad():
        expected = model(torch.tensor(sequences)).logits
    runner = open_runner(tmp_path, page_size=page_size)
    for slot, position, logits in logits_on_a_schedule(runner, sequences, SCHEDULE):
        torch.testing.assert_close(logits, expected[slot, position], atol=1e-4, rtol=1e-4)
