"""`kvbaton plan`, from its flags to its files."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from msgspec.structs import replace

from kvbaton.cli.main import build_parser
from kvbaton.errors import StartupError
from kvbaton.planner.profile import read_profile
from testing.served import Served
from tests.helm.rendering import render, settings

LOAD = "--input-tokens 8000 --output-tokens 40 --ttft-ms 1500 --tpot-ms 20 --trial-seconds 5"
HELM = shutil.which(os.environ.get("HELM", "helm")) or shutil.which(Path(sys.prefix, "tools/helm4/bin/helm"))


@pytest.fixture
def model(tmp_path):
    """The sizes of the first model in the H100 profile."""
    sizes = read_profile("h100").measurements[0].signature
    config = {name: value for name, value in sizes.items() if name not in ("tp", "weight_dtype", "kv_dtype")}
    (folder := tmp_path / "model").mkdir()
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 40960}))
    return folder


@pytest.fixture
def plan(capsys, model):
    def run(flags):
        arguments = build_parser().parse_args(["plan", str(model), *flags.split()])
        assert arguments.run(arguments) == 0
        return capsys.readouterr().out

    return run


def test_it_labels_every_figure_and_marks_the_cheapest(plan):
    out = plan(f"{LOAD} --rate 5")
    assert "(measured)" in out
    assert "(derived from Qwen3-8B on H100 80GB, unverified)" in out
    assert "link: 0.4 GB/s (assumed" in out
    rows = [line for line in out.splitlines() if "  simulated" in line]
    assert len(rows) == 6
    (chosen,) = (each.split() for each in rows if each.startswith("*"))
    assert chosen[4] == "unified"
    assert f"Cheapest for 5 requests/s: {chosen[3]} unified" in out


@pytest.mark.slow
def test_a_layout_that_fails_has_no_size_and_a_written_link_is_not_called_measured(plan, tmp_path):
    (path := tmp_path / "gpu.json").write_bytes(replace(read_profile("h100"), link_speed=1e8).encode())
    out = plan(f"{LOAD} --rate 2 --tp 1 --gpu {path}")
    assert "link: 0.1 GB/s (given by the profile)" in out
    assert ["-", "1", "split", "0", "0"] in [line.split()[:5] for line in out.splitlines()]


def test_measured_costs_need_no_torch(model):
    flags = ["plan", str(model), *LOAD.split(), "--gpus", "1", "--json"]
    script = f"""
import sys
from kvbaton.cli.main import build_parser
args = build_parser().parse_args({flags})
args.run(args)
sys.exit("torch" in sys.modules)"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    (layout,) = json.loads(done.stdout)["layouts"]
    assert (layout["kind"], layout["costs_are"], layout["goodput_is"]) == ("unified", "measured", "simulated")
    assert 1 < layout["goodput"] < 7.5  # a prompt takes 0.2 s, and a tenth may be refused


@pytest.mark.skipif(not HELM, reason="needs Helm")
@pytest.mark.parametrize(
    ("flags", "roles"),
    [
        ("--tp 2 --gpus 4", ["unified"]),
        # No prompt fits beside a stream within this target.
        ("--tp 1 --gpus 4 --tpot-ms 7 --link-gb-per-s 100", ["prefill", "decode"]),
    ],
)
def test_helm_deploys_what_was_planned(plan, tmp_path, flags, roles):
    path = tmp_path / "values.yaml"
    found = json.loads(plan(f"{LOAD} {flags} --max-running 100 --context-length 9000 --json --values {path}"))
    (best,) = (each for each in found["layouts"] if each["best"])
    rendered = render("--values", path, helm=HELM)
    assert ("derived, and unverified" in path.read_text()) == (best["tp"] == 2)
    assert yaml.safe_load(path.read_text())["layout"] == ("split" if len(roles) == 2 else "unified")
    for role in roles:
        worker = settings(rendered, role)
        assert (worker.tp, worker.max_running, worker.context_length) == (best["tp"], 100, 9000)
        assert (worker.ttft_ms, worker.tpot_ms) == tuple(found["targets"].values())
        assert rendered["HorizontalPodAutoscaler", role]["spec"]["minReplicas"] == best["workers"][role]
    if len(roles) == 2:
        assert settings(rendered, "scheduler").adaptive_roles == best["workers"]["adaptive"]


def test_it_draws_a_plot(plan, tmp_path):
    pytest.importorskip("matplotlib")
    plan(f"{LOAD} --gpus 2 --tp 1 --plot {tmp_path}/plan.svg")
    assert "1 prefill + 1 decode, fixed" in (tmp_path / "plan.svg").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trace", "cached"), [("mooncake-conversation.jsonl.xz", 0.03), ("weka-coding-agent.tar.xz", 0.5)]
)
def test_it_plans_for_a_published_trace(plan, test_data, trace, cached):
    flags = f"--trace {test_data}/traces/{trace} --requests 300 --ttft-ms 4000 --tpot-ms 30 --gpus 2 --tp 1 --json"
    found = json.loads(plan(flags))
    assert "exceed the context, and are left out" in found["load"]
    unified = found["layouts"][0]
    assert unified["goodput"] > 0.1
    assert unified["trials"][0]["cached"] > cached


@pytest.mark.slow
def test_a_running_server_gives_the_profile(tiny, model, tmp_path, capsys):
    def run(model, *flags):
        arguments = build_parser().parse_args(["plan", *map(str, (model, *flags))])
        arguments.run(arguments)
        return capsys.readouterr().out

    path, load = (
        tmp_path / "gpu.json",
        "--input-tokens 100 --output-tokens 10 --ttft-ms 60000 --requests 40 --gpus 1",
    )
    with Served(tiny, "--unified", 1, "--kv-tokens", 4096) as served:
        source, (worker,) = ("--from-server", "--address", served.address), served.workers().values()
        assert not run(tiny, *source, "--save-profile", path)
        with pytest.raises(StartupError, match="serves a model with another config"):
            run(model, *source, *load.split())
        with pytest.raises(StartupError, match="runs with --kv-dtype auto"):
            run(tiny, *source, *load.split(), "--kv-dtype", "fp8")
    assert read_profile(str(path)).measurements[0].costs.encode().decode() == worker.step_costs
    assert "pool 4,096 tokens (measured)" in run(tiny, "--gpu", path, *load.split())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ttft-ms 100", "give either --rate"),
        ("--ttft-ms 100 --rate 1 --gpus 1", "give either --rate"),
        ("--rate 1", "needs a target"),
        (f"{LOAD} --gpus 1 --tp 2", "needs more than --gpus 1"),
        (f"{LOAD} --gpus 1 --gpu a100", "--gpu must be h100 or a profile's file"),
        (f"{LOAD} --gpus 1 --values /no/such/values.yaml", "--values cannot write"),
        (
            f'{LOAD} --gpus 1 --config-override {{"num_hidden_layers":400}}',
            "146 GiB of weights in its 79 GiB",
        ),
        (f"{LOAD} --gpus 1 --context-length 4000", "do not fit a context of 4,000"),
        (f"{LOAD} --gpus 1 --kv-tokens 9000000", "--kv-tokens 9000000 is more than"),
        (f"{LOAD} --gpus 2 --tp 2 --side-by-side", "--side-by-side cannot work"),
        (f"{LOAD} --gpus 1 --tpot-ms 2", "no layout meets the targets: .* 0.0% of requests meet them"),
    ],
)
def test_it_says_what_is_wrong(plan, flags, message):
    with pytest.raises(StartupError, match=message):
        plan(flags)
