"""Each way in which a model's weights get saved gives the logits of `transformers`, or is refused by name."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from kvbaton.errors import RequestError, StartupError
from tests.tiny_models import TIED_SAVES, save_tied_model, save_tiny_adapter, save_tiny_model
from tests.worker.runner.driving import logits_on_a_schedule, open_runner, random_tokens

TOKENS = random_tokens(12)
INDEX = "model.safetensors.index.json"


@torch.no_grad()
def check(runner, folder):
    expected = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([TOKENS])).logits[0, -1]
    ((_, _, logits),) = logits_on_a_schedule(runner, [TOKENS], [{0: len(TOKENS)}])
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("attention", ["auto", "transformers"])
@pytest.mark.parametrize("stored", TIED_SAVES)
def test_tied_weights(tmp_path, stored, attention):
    save_tied_model(tmp_path, stored)
    runner = open_runner(tmp_path, attention=attention)
    check(runner, tmp_path)
    assert bool(runner._params.tied) == (stored != "differing")  # or the head would take memory twice


@pytest.mark.parametrize("served", ["head", "differing"])
def test_an_update_from_tied_weights(tmp_path, served):
    save_tied_model(tmp_path, served)
    runner = open_runner(tmp_path)
    for seed, stored in enumerate(TIED_SAVES, 1):
        save_tied_model(folder := tmp_path / stored, stored, seed)
        if (served, stored) == ("head", "differing"):
            with pytest.raises(RequestError, match=r"lm_head\.weight is tied to .* and the two differ"):
                runner.controls.stage_folder(folder)
        else:
            staged = runner.controls.stage_folder(folder)
            assert staged.complete
            runner.controls.apply(staged)
            check(runner, folder)


def test_an_untied_model_without_a_head_is_refused(tmp_path):
    save_tied_model(tmp_path, "embedding")
    with pytest.raises(StartupError, match=r"lack lm_head\.weight"):
        open_runner(tmp_path, config_override='{"tie_word_embeddings": false}')


def test_a_single_file_saved_over_shards_is_served(tmp_path):
    save_tiny_model(tmp_path, "llama", max_shard_size="50KB")
    runner = open_runner(tmp_path)
    save_tiny_model(tmp_path, "llama", seed=1)
    assert (tmp_path / INDEX).is_file()
    check(open_runner(tmp_path), tmp_path)
    runner.controls.apply(runner.controls.stage_folder(tmp_path))
    check(runner, tmp_path)


@pytest.mark.parametrize("newer", ["shards", "single"])
def test_a_folder_with_the_weights_of_two_saves_is_refused_until_one_is_gone(tmp_path, newer):
    sizes = {"shards": "50KB", "single": "50GB"}
    folder, latest = tmp_path / "twice", tmp_path / "latest"
    save_tiny_model(latest, "llama", seed=1, max_shard_size=sizes.pop(newer))
    save_tiny_model(folder, "llama", max_shard_size=sizes.popitem()[1])
    runner = open_runner(folder)
    shutil.copytree(latest, folder, dirs_exist_ok=True)
    with pytest.raises(StartupError, match="two saves"):
        open_runner(folder)
    with pytest.raises(RequestError, match="two saves"):
        runner.controls.stage_folder(folder)
    (folder / ("model.safetensors" if newer == "shards" else INDEX)).unlink()
    check(open_runner(folder), latest)


def test_an_adapter_saved_over_its_base_is_refused(tmp_path):
    save_tiny_model(tmp_path, "llama")
    save_tiny_adapter(tmp_path, tmp_path, 1)
    with pytest.raises(StartupError, match="both a whole model and an adapter"):
        open_runner(tmp_path)


def test_the_file_that_the_config_names_goes_first(tmp_path):
    save_tiny_model(tmp_path, "llama")
    doubled = {name: 2 * each for name, each in load_file(tmp_path / "model.safetensors").items()}
    save_file(doubled, tmp_path / "tuned.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"transformers_weights": "tuned.safetensors"}))
    check(open_runner(tmp_path), tmp_path)


@pytest.mark.parametrize("files", [None, [], {"a": 1}, {"a": "../model.safetensors"}])
def test_a_bad_index_is_named(tmp_path, files):
    (tmp_path / "config.json").write_text('{"model_type": "llama", "max_position_embeddings": 64}')
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": files}))
    with pytest.raises(StartupError, match=f"the weight_map of .*{INDEX}"):
        open_runner(tmp_path)
