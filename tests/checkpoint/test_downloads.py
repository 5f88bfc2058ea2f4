"""The hub's real client, against a mock hub."""

import json
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from grpc import StatusCode
from huggingface_hub import constants, file_download
from huggingface_hub.utils import _http

from kvbaton.checkpoint import load_roots
from kvbaton.checkpoint.checkpoint import open_checkpoint
from kvbaton.config.settings import ModelSettings
from kvbaton.errors import RequestError, StartupError
from tests.mock_hub import COMMIT, NAME, MockHub

SHARDS = {"layers-0.safetensors", "outside.safetensors"}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    config = {"model_type": "llama", "max_position_embeddings": 64}
    index = {"weight_map": {name: name for name in SHARDS}}
    with MockHub() as hub:
        hub.files = {name: name.encode() for name in (*SHARDS, "consolidated.safetensors")}
        hub.files["config.json"] = json.dumps(config).encode()
        hub.files["model.safetensors.index.json"] = json.dumps(index).encode()
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(_http, "time", SimpleNamespace(sleep=lambda _: None))  # between retries
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        yield hub
        hub.shutdown()


def start(revision=None, name=NAME, weights=True):
    return open_checkpoint(ModelSettings(model=name, revision=revision), weights=weights)


def update(revision=None, name=NAME):
    return load_roots.find_checkpoint(f"hf://{name}@{revision or 'main'}", "hf://owner", "folder")


def check_failure(words, code, **which):
    with pytest.raises(StartupError, match=words):
        start(**which)
    with pytest.raises(RequestError, match=words) as caught:
        update(**which)
    assert caught.value.code == code


@pytest.mark.parametrize("fetch", [start, update])
@pytest.mark.parametrize("single", [set(), {"model.safetensors"}], ids=["sharded", "both"])
def test_only_the_weights_that_transformers_would_load_are_fetched(hub, fetch, single):
    hub.files |= dict.fromkeys(single, b"single")
    assert {path.name for path in fetch().folder.glob("*.safetensors")} == (single or SHARDS)


def test_a_commit_with_both_kinds_of_weights_starts_from_the_single_file(hub):
    hub.files["model.safetensors"] = b"single"
    load_roots.find(f"hf://{NAME}", "hf://owner", ["*"], "folder")
    assert [path.name for path in start().weight_files()] == ["model.safetensors"]


@pytest.mark.parametrize("revision", [None, COMMIT])
@pytest.mark.parametrize("listed", [True, False], ids=["with its list of files", "without"])
def test_what_was_downloaded_starts_offline(hub, monkeypatch, tmp_path, revision, listed):
    start()
    cache = shutil.copytree(
        constants.HF_HUB_CACHE, tmp_path / "copy", ignore=None if listed else shutil.ignore_patterns("trees")
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.paths.clear()
    checkpoint = start(revision)
    assert (checkpoint.commit, update(revision).folder) == (COMMIT, checkpoint.folder)
    assert {path.read_text() for path in checkpoint.weight_files()} == SHARDS
    assert not hub.paths


def test_offline_what_is_missing_is_named(hub, monkeypatch):
    start(weights=False)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    check_failure(r"HF_HUB_OFFLINE is set.*layers-0\.safetensors", StatusCode.NOT_FOUND)
    check_failure("is not in .*cache.*HF_HUB_OFFLINE is set", StatusCode.NOT_FOUND, name="owner/other")


def test_what_was_downloaded_starts_while_the_hub_refuses(hub):
    folder = start().folder
    hub.refusals["/"] = 429, ""
    assert start().folder == start(COMMIT).folder == folder


@pytest.mark.parametrize(
    ("where", "refusal", "words", "code"),
    [
        ("/revision/", (429, ""), "429, its rate limit", StatusCode.UNAVAILABLE),
        ("/tree/", (429, ""), "429, its rate limit", StatusCode.UNAVAILABLE),
        ("/outside", (429, ""), "429, its rate limit", StatusCode.UNAVAILABLE),
        ("/", (503, ""), "answered 503", StatusCode.UNAVAILABLE),
        ("/resolve/", (403, "GatedRepo"), "is gated", StatusCode.PERMISSION_DENIED),
        ("/", (404, "RepoNotFound"), "was not found on the hub", StatusCode.NOT_FOUND),
        ("/", (404, "RevisionNotFound"), "has no revision", StatusCode.NOT_FOUND),
    ],
)
def test_a_refusal_of_the_hub_is_reported_as_what_it_is(hub, where, refusal, words, code):
    hub.refusals[where] = refusal
    check_failure(words, code)


def test_a_hub_that_is_away_is_not_taken_for_a_missing_model(hub):
    hub.shutdown()
    hub.server_close()
    check_failure("cannot be downloaded from the hub: .*refused", StatusCode.UNAVAILABLE)


def test_a_full_disk_is_named(hub, monkeypatch):
    def to_a_full_disk(url, _, *, get=file_download.http_get, **options):
        with open("/dev/full", "wb", buffering=0) as full:
            get(url, full, **options)

    monkeypatch.setattr(file_download, "http_get", to_a_full_disk)
    check_failure("does not fit on the disk of .*cache", StatusCode.RESOURCE_EXHAUSTED)


def test_a_cache_that_cannot_be_written_is_named(hub):
    Path(constants.HF_HUB_CACHE).write_text("a file in the folder's place")
    check_failure("cannot be written to the cache: .*cache", StatusCode.FAILED_PRECONDITION)
