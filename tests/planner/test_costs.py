"""Profiles, and costs that are derived from a config. The oracles are the sizes that the models' makers publish."""

import json

import pytest
from msgspec.structs import replace

from kvbaton.checkpoint.checkpoint import open_checkpoint
from kvbaton.config.settings import WorkerSettings
from kvbaton.errors import StartupError
from kvbaton.planner.derive import derive_costs
from kvbaton.planner.profile import read_profile
from kvbaton.planner.shapes import shape_of, signature
from kvbaton.planner.workers import TP_SIZES, candidates, size_worker

H100 = read_profile("h100")
MEASURED = H100.measurements[0]


@pytest.fixture
def model(test_data):
    def open_model(name, **flags):
        settings = WorkerSettings(model=str(test_data / "configs" / name), kvstore="", **flags)
        return settings, open_checkpoint(settings, weights=False)

    return open_model


def test_a_profile_of_version_1_is_read_and_written_alike(tmp_path, request):
    stored = request.config.rootpath / "tests/stored/gpu-profile-1.json"
    profile = read_profile(str(stored))
    assert profile.measurements[0].costs.divisions[0].decode_sms == 32
    (saved := tmp_path / "saved.json").write_bytes(b"\xef\xbb\xbf" + profile.encode())
    assert read_profile(str(saved)) == profile


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda each: each.update(version=2, flops="new"), "has version 2, and this release reads 1"),
        (lambda each: each.update(bandwidth=0), r"> 0.0 - at `\$.bandwidth`"),
        (lambda each: each.update(bandwidth=3350), "must be in bytes a second, such as 25e9, and not 3350"),
        (lambda each: each.update(flops=989), "must be in FLOP/s"),
        (lambda each: each.update(bandwith=1), "unknown field `bandwith`"),
        (lambda each: each["measurements"][0]["costs"]["steps"].reverse(), "rising pairs"),
    ],
)
def test_a_bad_profile_is_refused_by_name(tmp_path, change, message):
    change(fields := json.loads(H100.encode()))
    (path := tmp_path / "gpu.json").write_text(json.dumps(fields))
    with pytest.raises(StartupError, match=message):
        read_profile(str(path))


def test_costs_follow_the_card():
    same = derive_costs(MEASURED.shape, H100, MEASURED, H100)
    assert [each for _, each in same.steps] == pytest.approx([each for _, each in MEASURED.costs.steps])
    faster = derive_costs(MEASURED.shape, replace(H100, bandwidth=2 * H100.bandwidth), MEASURED, H100)
    assert faster.context == pytest.approx(same.context / 2)
    assert 0.5 < faster.steps[0][1] / same.steps[0][1] < 0.6
    assert faster.token == pytest.approx(same.token, rel=0.01)


def test_costs_derived_from_one_measured_model_are_near_those_of_the_other():
    other = H100.measurements[1]
    derived = derive_costs(other.shape, H100, MEASURED, H100)
    for tokens, seconds in other.costs.steps:
        assert derived.step_seconds(tokens) == pytest.approx(seconds, rel=0.2)
    assert (derived.pair, derived.context) == pytest.approx((other.costs.pair, other.costs.context), rel=0.3)


def test_the_shipped_measurements_are_of_the_published_configs(model):
    for each in H100.measurements:
        opened = model(f"Qwen--{each.model}")
        assert (each.signature, each.shape) == (signature(*opened), shape_of(*opened))
        assert not size_worker(*opened, H100, 1000).derived_from
    assert size_worker(*model("Qwen--Qwen3-8B", kv_dtype="fp8"), H100, 1000).derived_from


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("Qwen--Qwen3-8B", 6.95),  # without embeddings
        ("Qwen--Qwen3-32B", 31.2),
        ("Qwen--Qwen3-VL-30B-A3B-Instruct", 3.3 - 0.62),  # active, less the embedding and the head
        ("mistralai--Mixtral-8x7B-v0.1", 12.9 - 0.26),
        ("openai--gpt-oss-120b", 5.13 - 0.58),  # its makers count the head alone
    ],
)
def test_a_token_uses_the_published_number_of_parameters(model, name, billions):
    assert shape_of(*model(name)).token_flops / 2e9 == pytest.approx(billions, rel=0.03)


def test_two_ranks_are_faster_than_one_but_not_twice(model):
    one, two = (size_worker(*model("Qwen--Qwen3-32B-FP8", tp=tp), H100, 1000).spec for tp in (1, 2))
    assert 0.5 < two.costs.token / one.costs.token < 0.8
    assert 0.5 < two.costs.steps[0][1] / one.costs.steps[0][1] < 0.8
    assert two.token_bytes == one.token_bytes == 2 * 64 * 8 * 128 * 2
    assert two.kv_tokens > 2 * one.kv_tokens


@pytest.mark.slow
def test_every_published_config_gets_a_worker_or_a_reason(model, test_data):
    refused = set()
    for folder in (test_data / "configs").iterdir():
        try:
            spec = next(candidates(*model(folder.name), H100, TP_SIZES, 2000)).spec
        except StartupError as error:
            assert "no room" in str(error) or "EAGLE-3" in str(error)
            refused.add(folder.name.split("--")[0].split("-")[0])
        else:
            assert 0.0005 < spec.costs.steps[0][1] < 0.03
            assert spec.kv_tokens * spec.token_bytes < spec.tp * 80e9
    assert refused == {"Qwen", "deepseek", "eagle3", "moonshotai", "zai"}
