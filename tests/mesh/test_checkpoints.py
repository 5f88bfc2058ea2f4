"""Checkpoints with the oddities of published ones, through disaggregated workers."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from kvbaton.checkpoint.checkpoint import open_checkpoint
from kvbaton.cluster.fingerprint import differences
from kvbaton.config.settings import ModelSettings
from testing.oracle import greedy
from tests.mesh.test_requests import GREEDY
from tests.tiny_models import save_tied_model, save_tiny_adapter, save_tiny_model, save_tiny_tokenizer
from tests.worker.runner.driving import random_tokens

TEXT, PROMPT = "Hello there, how are you today?", random_tokens(40)


@pytest.mark.filterwarnings("ignore:Found unexpected adapter keys")
async def test_a_mislabelled_tokenizer_a_head_of_its_own_and_a_narrowed_adapter(real, tmp_path):
    model, adapter = tmp_path / "model", tmp_path / "adapter"
    save_tiny_model(model, "llama", max_shard_size="50KB")  # which leaves its index
    save_tied_model(model, "differing", seed=1)
    saved = save_tiny_tokenizer(model, tokenizer_class="LlamaTokenizerFast")
    save_tiny_adapter(adapter, model, 1)
    config = json.loads((adapter / "adapter_config.json").read_text())
    (adapter / "adapter_config.json").write_text(json.dumps(config | {"target_modules": ["v_proj"]}))
    await real.serve(model, "p1", "d1", max_adapters=1, load_roots=str(tmp_path))

    answer = await real.client.generate(TEXT, max_tokens=8, **GREEDY)
    assert list(answer.token_ids) == greedy(str(model), saved.encode(TEXT).ids, 8)
    assert real.workers["d1"].report().load.pages_received

    bound = await real.http.completions.create(
        model="tiny", prompt=TEXT, max_tokens=16, extra_body={"regex": "one two three"}
    )
    assert bound.choices[0].text == "one two three"

    await real.client.load_adapter("narrow", adapter)
    oracle = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model), adapter)
    expected = oracle.generate(torch.tensor([PROMPT]), max_new_tokens=8, do_sample=False, eos_token_id=None)
    answer = await real.client.generate(PROMPT, model="narrow", max_tokens=8, **GREEDY)
    assert list(answer.token_ids) == expected[0, len(PROMPT) :].tolist()


@pytest.mark.parametrize("tuned", [False, True], ids=["sharded anew", "one value apart"])
async def test_pages_move_only_between_equal_weights(real, tmp_path, tuned):
    one, other = tmp_path / "one", tmp_path / "other"
    save_tiny_model(one, "llama")
    if tuned:
        tensors = load_file(shutil.copytree(one, other) / "model.safetensors")
        tensors["model.layers.0.mlp.up_proj.weight"][-1, -1] += 1e-6
        save_file(tensors, other / "model.safetensors")
    else:
        save_tiny_model(other, "llama", max_shard_size="50KB")
    await real.serve(one, "p1", api_server={"skip_tokenizer": True})
    real._checkpoint = open_checkpoint(ModelSettings(model=str(other)), weights=True)
    await real.add("d1")
    prefill, decode = (real.workers[name].report for name in ("p1", "d1"))

    answer = await real.client.generate(PROMPT, max_tokens=8, **GREEDY)
    assert list(answer.token_ids) == greedy(str(one), PROMPT, 8)
    assert bool(decode().load.pages_received) != tuned
    assert differences(prefill().fingerprint, decode().fingerprint).partition(" ")[0] == "weights" * tuned
