"""`kvbaton serve` as installed from a wheel, with mutual TLS and a config override. The tests share one mesh."""

import json
import shutil
import site
import subprocess
import sys
import venv

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from testing.oracle import greedy
from testing.served import Served
from tests.e2e.probes import ON_CPU
from tests.e2e.test_lifecycle import PROMPT, ROOT, generate

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 40960}


def install(folder, source):
    """Install a copy of the checkout into a new environment, and return its `kvbaton` command."""
    copy = folder / "source"
    for name in ("kvbaton", "services"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)

    def run(*command):
        subprocess.run(command, cwd=copy, check=True, capture_output=True)

    # The dependencies come from this environment's folders, without its link to the checkout.
    venv.create(folder / "venv")
    (packages,) = folder.glob("venv/lib/*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    if source == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder)
        (target,) = folder.glob("*.whl")
    else:
        for command in ("init", "add .", "-c user.name=test -c user.email=test@localhost commit -m test"):
            run("git", *command.split())
        target = f"git+{copy.as_uri()}"
    flags = "--no-deps --no-index --no-build-isolation --ignore-installed"
    run(folder / "venv/bin/python", "-m", "pip", "install", *flags.split(), target)
    shutil.rmtree(copy)
    for top in ("kvbaton", "services"):
        modules = [each.relative_to(ROOT / top) for each in (ROOT / top).rglob("*.py")]
        assert [each for each in modules if not (packages / "kvbaton" / each).is_file()] == []
    return [folder / "venv/bin/kvbaton"]


@pytest.fixture(scope="module")
def stretched(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("stretched") / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"rope_parameters": config["rope_parameters"] | YARN})
    )
    return str(folder)


@pytest.fixture(scope="module")
def mesh(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    key, cert = folder / "key.pem", folder / "cert.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=kvbaton -addext subjectAltName=DNS:kvbaton"
    subprocess.run([*make.split(), "-keyout", key, "-out", cert], check=True, capture_output=True)
    tls = "--mesh-cert", cert, "--mesh-key", key, "--mesh-ca", cert
    override = "--config-override", json.dumps({"rope_scaling": YARN}), "--context-length", 50_000
    with Served(tiny, *ON_CPU, *tls, *override, command=install(folder, "wheel")) as mesh:
        mesh.cert = cert.read_bytes()
        yield mesh


def test_the_override_reaches_every_service(mesh, tiny, stretched):
    assert mesh.client.model_info().max_length == 50_000
    assert generate(mesh, 30) == greedy(stretched, PROMPT, 30) != greedy(tiny, PROMPT, 30)


def test_a_caller_without_the_certificate_reaches_no_worker(mesh):
    address, names = mesh.workers()["decode-0"].address, [("grpc.ssl_target_name_override", "kvbaton")]
    anonymous = grpc.secure_channel(address, grpc.ssl_channel_credentials(mesh.cert), names)
    for channel in (grpc.insecure_channel(address), anonymous):
        with channel, pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
            health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=10)


def test_sigterm_lets_a_stream_finish(mesh, stretched):
    """It stops the mesh, so it comes last."""
    chunks = mesh.client.stream(PROMPT, max_tokens=600, temperature=0, ignore_eos=True)
    tokens = list(next(chunks).token_ids)
    mesh.process.terminate()
    tokens += [token for chunk in chunks for token in chunk.token_ids]
    assert (len(tokens), tokens[:10]) == (600, greedy(stretched, PROMPT, 10))
    assert mesh.process.wait(30) == 0


@pytest.mark.slow
def test_it_serves_when_installed_from_a_git_url(tiny, tmp_path):
    with Served(tiny, *ON_CPU, "--unified", 1, command=install(tmp_path, "git URL")) as mesh:
        assert generate(mesh) == greedy(tiny, PROMPT, 10)
