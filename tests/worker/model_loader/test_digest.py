import json
import os

import numpy as np
import pytest
from safetensors.numpy import save_file

from kvbaton.errors import StartupError
from kvbaton.worker.model_loader import digest

TENSORS = {
    "a": np.arange(150, dtype=np.uint8).reshape(10, 15),
    "b": np.arange(150, dtype=np.uint8)[::-1].reshape(10, 15).copy(),
    "empty": np.zeros(0, np.float32),
}


@pytest.fixture
def digest_of(tmp_path, monkeypatch):
    monkeypatch.setattr(digest, "_CHUNK_BYTES", 64)

    def digest_of(*shards, metadata=None):
        paths = [tmp_path / f"{index}.safetensors" for index in range(len(shards))]
        for path, shard in zip(paths, shards, strict=True):
            save_file(shard, path, metadata)
        with digest.hashing(paths) as result:
            return result()

    return digest_of


def test_one_bit_counts_wherever_it_lies_in_a_piece(digest_of):
    found = {digest_of(TENSORS)}
    for at in (offsets := [0, 1, 63, 64, 65, 100, 127, 128, 149]):
        changed = TENSORS["b"].copy()
        changed.flat[at] ^= 1
        found.add(digest_of(TENSORS | {"b": changed}))
    assert len(found) == 1 + len(offsets)


def test_names_types_and_shapes_count(digest_of):
    a, b = TENSORS["a"], TENSORS["b"]
    changes = [{}, {"a": b, "b": a}, {"a": a.view(np.int8)}, {"a": a.reshape(15, 10)}]
    assert len({digest_of(TENSORS | each) for each in changes}) == len(changes)


def test_sharding_metadata_and_the_number_of_threads_do_not(digest_of, monkeypatch):
    whole = digest_of(TENSORS)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(5))
    assert digest_of(*({name: TENSORS[name]} for name in reversed(TENSORS)), metadata={"step": "1"}) == whole


def test_a_file_that_is_saved_again_during_the_load_is_refused(tmp_path):
    save_file(TENSORS, path := tmp_path / "model.safetensors")
    os.utime(path, (0, 0))
    with digest.hashing([path]) as result, pytest.raises(StartupError, match="changed while it was loaded"):
        save_file(TENSORS | {"a": TENSORS["b"]}, path)
        result()


@pytest.mark.parametrize("header", [None, [], {"a": 1}, {"a": {"data_offsets": [0, 1 << 60]}}])
def test_a_damaged_file_is_named(tmp_path, header):
    text = json.dumps(header).encode()
    data = b"version https://git-lfs" if header is None else len(text).to_bytes(8, "little") + text
    (path := tmp_path / "model.safetensors").write_bytes(data)
    with pytest.raises(StartupError, match=r"cannot read .*model\.safetensors"), digest.hashing([path]):
        pass
