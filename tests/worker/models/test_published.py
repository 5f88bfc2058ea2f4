"""Every published config in KVBATON_TEST_DATA starts, shrunk and with random weights, or is refused with its reason."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from transformers import DeepseekV3ForCausalLM

from kvbaton.checkpoint.checkpoint import open_checkpoint
from kvbaton.config.settings import TokenizerSettings, WorkerSettings
from kvbaton.errors import StartupError
from kvbaton.tokenizer.model_info import load_model as load_front
from kvbaton.worker.main import load_model
from tests.tiny_models import save_tiny_tokenizer
from tests.worker.runner.driving import check_logits, open_runner

DATA = os.environ.get("KVBATON_TEST_DATA")
NAMES = sorted(path.name for path in Path(DATA).glob("configs/*")) if DATA else []
REFUSED = {
    "eagle3-yuhuili-Llama-3.1-8B": "is an EAGLE-3 draft",
}
# The most that each size may be. A head keeps its size, which the rope settings depend on.
SMALL = {
    **dict.fromkeys(("intermediate_size", "moe_intermediate_size", "q_lora_rank", "kv_lora_rank"), 128),
    **dict.fromkeys(("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"), 128),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 16),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "linear_num_key_heads"), 2),
    "hidden_size": 256,
    "num_hidden_layers": 6,
    "linear_num_value_heads": 2,
    "mamba_num_heads": 8,
    "num_global_key_value_heads": 1,
}


def shrunk(source, folder):
    """The folder has no weights and no vocabulary, so it gets a byte-level one under its own tokenizer config."""
    save_tiny_tokenizer(folder)
    for path in source.iterdir():
        shutil.copyfile(path, folder / path.name)
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    text |= {name: min(text[name], most) for name, most in SMALL.items() if text.get(name)}
    text |= {name: text[name][:6] for name in ("layer_types", "hybrid_override_pattern") if name in text}
    text["vocab_size"] = 640
    for name in ("pad_token_id", "bos_token_id", "eos_token_id"):
        text.pop(name, None)
    (folder / "config.json").write_text(json.dumps(config))
    return config


def start(folder):
    options = {"model": str(folder), "context_length": 256}
    settings = TokenizerSettings(scheduler="unused:1", **options)
    front = load_front(settings, open_checkpoint(settings, weights=False))
    engine = {
        "device": "cpu",
        "transport": "grpc",
        "kv_tokens": 256,
        "max_running": 2,
        "random_weights": True,
    }
    settings = WorkerSettings(kvstore="unused:1", **options, **engine)
    with ThreadPoolExecutor(1) as thread:
        return front, load_model(settings, open_checkpoint(settings, weights=False), thread)


@pytest.mark.parametrize("name", NAMES)
def test_a_published_config_starts_or_is_refused_with_its_reason(test_data, tmp_path, name):
    shrunk(test_data / "configs" / name, tmp_path)
    if name in REFUSED:
        with pytest.raises(StartupError, match=REFUSED[name]):
            start(tmp_path)
        return
    front, model = start(tmp_path)
    (tokens,) = front.vocabulary.encode(["Hello there"], add_special_tokens=False)
    assert front.vocabulary.decode(tokens, skip_special_tokens=True) == "Hello there"
    assert model.model_info.identity == front.checkpoint.identity()


def test_kimi_k2_gives_the_logits_of_the_class_that_it_names(test_data, tmp_path):
    config = shrunk(test_data / "configs/moonshotai--Kimi-K2-Instruct", tmp_path)
    del config["quantization_config"]
    config["num_hidden_layers"] = 2
    fields = {name: value for name, value in config.items() if name != "model_type"}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        oracle = DeepseekV3ForCausalLM(DeepseekV3ForCausalLM.config_class(**json.loads(json.dumps(fields))))
    oracle.eval().save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(config))
    check_logits(open_runner(tmp_path, dtype="float32", context_length=256), oracle)
