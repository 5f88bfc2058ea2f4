import json
import shutil
from fnmatch import fnmatch
from pathlib import Path

from kvbaton import sources
from kvbaton.checkpoint import open_checkpoint
from kvbaton.settings import ModelSettings


def test_a_hub_models_weights_are_the_files_that_its_index_names(tiny, tmp_path, monkeypatch):
    index = {"weight_map": {"a": "layers-0.safetensors", "b": "outside.safetensors"}}
    hub = dict.fromkeys(("layers-0.safetensors", "outside.safetensors", "consolidated.safetensors"), "")
    hub |= {
        "config.json": Path(tiny, "config.json").read_text(),
        "model.safetensors.index.json": json.dumps(index),
    }
    folder = tmp_path / "commit"

    def snapshot_download(_, revision, allow_patterns):
        folder.mkdir(exist_ok=True)
        for name in (name for name in hub if any(fnmatch(name, each) for each in allow_patterns)):
            (folder / name).write_text(hub[name])
        return str(folder)

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    for fetch in (
        lambda: open_checkpoint(ModelSettings(model="owner/name"), weights=True),
        lambda: sources.find_checkpoint("hf://owner/name", "hf://owner", "folder"),
    ):
        assert {path.name for path in fetch().folder.glob("*.safetensors")} == {*index["weight_map"].values()}
        shutil.rmtree(folder)
