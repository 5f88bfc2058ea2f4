"""Starting and stopping `kvbaton serve`."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from testing.oracle import greedy
from testing.served import Served, free_ports, wait_until
from tests.e2e.probes import ON_CPU, alive, kvbaton

ROOT = Path(__file__).parents[2]
PROMPT = list(range(100, 140))


def generate(mesh, count=10):
    return list(mesh.client.generate(PROMPT, max_tokens=count, temperature=0, ignore_eos=True).token_ids)


def start_up_error(model, *flags, **options):
    http, grpc_port = free_ports(2)
    result = kvbaton(
        "serve",
        model,
        "--http-port",
        http,
        "--grpc-port",
        grpc_port,
        "--log-level",
        "error",
        *flags,
        **options,
    )
    assert result.returncode in (1, 2)
    (line,) = result.stderr.splitlines()
    return line


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--context-length", 99999], "--context-length 99999 is above the model's limit of 40960"),
        (["--config-override", "{rope"], "--config-override is not valid JSON"),
        (
            ["--config-override", '{"model_type": "t5", "architectures": ["T5Model"]}'],
            "supported: Llama",
        ),
        (["--revision", "main"], "is a folder"),
        (["--prefill", 0, "--decode", 0], "nothing could serve"),
        (["--kv-tokens", "many"], "--kv-tokens must be a whole number"),
        (["--transport", "pigeon"], "--transport must be one of auto, ucx, grpc"),
        (["--otlp-endpoint", "jaeger"], "--otlp-endpoint must look like"),
        (["--mesh-ca", "ca.pem"], "go together"),
        (["--pre", 2], "did you mean --prefill?"),
        # This one comes from both workers, which take long to start.
        pytest.param(
            ["--rdma-device", "mlx5_99", "--transport", "grpc"],
            "--rdma-device needs UCX",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_bad_flag_ends_start_up_with_one_line(tiny, flags, words):
    assert words in start_up_error(tiny, *flags)


def test_a_missing_model_a_busy_port_and_a_misspelt_variable_end_start_up_with_one_line(tiny, tmp_path):
    assert "neither a folder nor a hub name" in start_up_error(tmp_path / "absent")
    assert "config.json" in start_up_error(tmp_path)
    shutil.copy(Path(tiny) / "config.json", tmp_path)
    assert "has no model.safetensors" in start_up_error(tmp_path)
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    assert "HF_HUB_OFFLINE is set" in start_up_error("no-such/model", env=offline)
    assert "did you mean KVBATON_KV_TOKENS" in start_up_error(
        tiny, env=os.environ | {"KVBATON_KV_TOKEN": "5"}
    )
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        assert f"127.0.0.1:{port}: Address already in use" in start_up_error(tiny, "--grpc-port", port)


@pytest.mark.slow
def test_without_ucx_auto_warns_and_uses_grpc_but_an_explicit_ucx_fails(tiny, tmp_path):
    (tmp_path / "nixl_cu13.py").write_text("raise ImportError('no wheel for this machine')")
    environment = {
        "PYTHONPATH": os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    }
    line = start_up_error(tiny, *ON_CPU, "--transport", "ucx", "--unified", 1, env=os.environ | environment)
    assert "--transport ucx cannot work here" in line
    assert "--transport grpc would" in line
    with Served(tiny, *ON_CPU, environment=environment) as mesh:
        assert generate(mesh) == greedy(tiny, PROMPT, 10)
        assert mesh.workers()["decode-0"].transport == "grpc"
        assert "WARNING decode-0: pages will move over gRPC" in mesh.log
        mesh.process.kill()  # even so, no service outlives it
        wait_until(lambda: not any(map(alive, mesh.pids().values())), 10)


@pytest.mark.slow
def test_the_first_run_streams_an_answer_and_goes_on_serving(tiny, tmp_path):
    http, grpc_port = free_ports(2)
    command = [
        sys.executable,
        ROOT / "scripts/first_run.py",
        tiny,
        str(http),
        str(grpc_port),
        *ON_CPU,
        "--unified=1",
    ]
    with (tmp_path / "out").open("w") as out, subprocess.Popen(command, stdout=out) as process:
        try:
            wait_until(lambda: "Still serving" in (tmp_path / "out").read_text(), 120)
            assert len((tmp_path / "out").read_text().partition("relay race?")[2].partition("Still")[0]) > 80
            assert kvbaton("status", "--address", f"127.0.0.1:{grpc_port}").returncode == 0
        finally:
            process.send_signal(signal.SIGINT)
