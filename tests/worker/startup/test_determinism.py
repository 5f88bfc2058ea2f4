"""When a worker is deterministic. These are dry runs for a GPU that need not be here."""

import pytest
import torch

from benchmarks.shapes import write_config
from kvbaton.checkpoint.checkpoint import open_checkpoint
from kvbaton.cli.layout import worker_roles
from kvbaton.cluster.fingerprint import differences
from kvbaton.config.parallel import ParallelSizes
from kvbaton.config.settings import ServeSettings, WorkerSettings
from kvbaton.errors import StartupError
from kvbaton.worker.distributed.collectives import Ranks
from kvbaton.worker.startup.determinism import fingerprint_of
from kvbaton.worker.startup.plan import LoadPlan
from tests.worker.runner.driving import open_runner


def settings_of(model="m", **options):
    return WorkerSettings(model=str(model), kvstore="unused:1", random_weights=True, **options)


@pytest.fixture
def is_on(tmp_path, monkeypatch):
    def plan(shape, capability=9, dtype=torch.bfloat16, **options):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (capability, 0))
        write_config(tmp_path, shape, 6 if "gemma" in shape else 4)
        settings = settings_of(tmp_path, **options)
        checkpoint, ranks = open_checkpoint(settings, weights=False), Ranks(ParallelSizes.of(settings))
        return LoadPlan(settings, checkpoint, "cuda", dtype, ranks).deterministic

    return plan


@pytest.mark.parametrize("shape", ["qwen3-8b", "qwen3-30b-a3b", "gemma-4-26b-a4b"])
def test_it_is_the_default_where_it_is_cheap(is_on, shape):
    assert is_on(shape) and not is_on(shape, deterministic=False)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ("qwen3.5-9b", {}),
        ("gpt-oss-20b", {}),
        ("qwen3-8b", {"weight_dtype": "fp8"}),
        ("qwen3-8b", {"kv_dtype": "fp8"}),
        ("qwen3-8b", {"max_adapters": 1}),
        ("qwen3-8b", {"tp": 4}),
    ],
    ids=str,
)
def test_elsewhere_the_flag_turns_it_on(is_on, shape, options):
    assert is_on(shape, deterministic=True, **options) and not is_on(shape, **options)


@pytest.mark.parametrize(
    ("shape", "options", "reason"),
    [
        ("qwen3-8b", {"capability": 8}, "needs a Hopper GPU"),
        ("qwen3-8b", {"dtype": torch.float32}, "in float32"),
        ("qwen3-8b", {"page_size": 8}, "pages of 8"),
        ("gpt-oss-20b", {"kv_dtype": "fp8"}, "8-bit heads of 64"),
        ("moonlight-16b-a3b", {}, "latent"),
        ("qwen3-30b-a3b", {"dp": 2}, "--dp 1 would"),
    ],
    ids=str,
)
def test_where_it_cannot_hold_it_is_off_and_the_flag_is_refused(is_on, shape, options, reason):
    assert not is_on(shape, **options)
    with pytest.raises(StartupError, match=f"--deterministic cannot work .*{reason}"):
        is_on(shape, deterministic=True, **options)


def test_a_cpu_refuses_the_flag_and_keeps_its_opposite_in_the_fingerprint(tiny):
    with pytest.raises(StartupError, match="needs a Hopper GPU"):
        open_runner(tiny, deterministic=True)
    assert open_runner(tiny, deterministic=False).fingerprint["deterministic"] == "off"


def test_workers_with_the_flag_pair_only_with_their_like():
    def apart(left, right):
        return differences(fingerprint_of(settings_of(**left)), fingerprint_of(settings_of(**right)))

    on = {"deterministic": True}
    assert all(apart(on, other) for other in ({}, {"deterministic": False}, on | {"tp": 2}))
    assert not apart(on, on | {"dp": 2}) and not apart({}, {"tp": 2})


def test_serve_refuses_sizes_that_could_not_pair():
    split = {"model": "m", "prefill": 1, "decode": 1, "prefill_tp": 2, "deterministic": True}
    assert worker_roles(ServeSettings(**split, decode_tp=2)) == ["prefill", "decode"]
    with pytest.raises(StartupError, match="one tensor-parallel size"):
        worker_roles(ServeSettings(**split))
