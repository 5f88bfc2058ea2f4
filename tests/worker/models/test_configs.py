"""Configs as they are published, which is not always how `transformers` saves them."""

import json

import pytest

from kvbaton.checkpoint.checkpoint import open_checkpoint
from kvbaton.config.settings import ModelSettings
from kvbaton.errors import StartupError

LINEAR = {"rope_type": "linear", "factor": 8.0}


def opened(folder, config, **changes):
    (folder / "config.json").write_text(json.dumps(config))
    return open_checkpoint(
        ModelSettings(model=str(folder), config_override=json.dumps(changes)), weights=False
    )


def test_another_decoder_is_passed_on_with_its_sizes_under_the_usual_names(tmp_path):
    config = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "n_positions": 96, "n_embd": 48}
    checkpoint = opened(tmp_path, config)
    assert (checkpoint.native, checkpoint.generates, checkpoint.context_length) == (False, True, 96)
    assert checkpoint.text_config["hidden_size"] == 48
    assert checkpoint.config == config
    with pytest.raises(
        StartupError, match=r"GPT2Model, which is not supported; supported: .*DeepseekV3ForCausalLM"
    ):
        opened(tmp_path, config | {"architectures": ["GPT2Model"]})


def test_gemma3_gets_its_defaults_and_the_outer_end_tokens(tmp_path):
    text = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    checkpoint = opened(tmp_path, {"model_type": "gemma3", "eos_token_id": [1, 106], "text_config": text})
    assert (checkpoint.native, checkpoint.vision, checkpoint.context_length) == (True, None, 131072)
    assert (checkpoint.text_config["vocab_size"], checkpoint.text_config["eos_token_id"]) == (
        262208,
        [1, 106],
    )


@pytest.mark.parametrize(
    "ropes",
    [
        {"rope_theta": 7, "rope_local_base_freq": 3},
        {"rope_parameters": {"full_attention": {"rope_theta": 7}, "sliding_attention": {"rope_theta": 3}}},
    ],
)
def test_an_override_scales_the_rope_of_full_layers_only(tmp_path, ropes):
    checkpoint = opened(tmp_path, {"model_type": "gemma3_text"} | ropes, rope_scaling=LINEAR)
    assert checkpoint.config["rope_parameters"] == {
        "full_attention": LINEAR | {"rope_theta": 7},
        "sliding_attention": {"rope_type": "default", "rope_theta": 3},
    }
