import json
import os
import shutil

import pytest
from huggingface_hub import snapshot_download

from tests.cluster.cluster import eventually, run
from tests.cluster.models import text_answer
from tests.cluster.release import NAME, revision


def test_a_pair_serves_a_hub_model_from_the_cache(cluster, release):
    if not cluster.local:
        pytest.skip("puts the model on the node")
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    snapshot = snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    repository = os.path.dirname(os.path.dirname(snapshot))
    shutil.copytree(repository, cluster.state / "hub/huggingface/hub" / os.path.basename(repository))
    run("chown", "--recursive", "10001", cluster.state / "hub")
    release.install(
        {
            "layout": "pair",
            "cache": {"hostPath": {"path": str(cluster.state / "hub")}},
            "env": [{"name": "HF_HUB_OFFLINE", "value": "1"}],
        }
    )
    cluster.helm("test", NAME)
    prompt = "The capital of France is"
    assert set(release.ask(model, prompt, 16).values()) == {text_answer(model, prompt, 16)}

    # cma is to host memory what cuda_ipc is to GPUs. The default seccomp profile of containerd 1.6 forbids it.
    unconfined = {
        "spec": {"template": {"spec": {"securityContext": {"seccompProfile": {"type": "Unconfined"}}}}}
    }
    cluster.kubectl("patch", f"deployment/{NAME}-pair", f"--patch={json.dumps(unconfined)}")
    eventually("the new pair", cluster.settled)
    assert [worker["transport"] for worker in release.workers()] == ["cma", "cma"]


def test_a_pair_with_a_frozen_worker_is_restarted_soon(cluster, release, restarts):
    if not cluster.local:
        pytest.skip("needs the pair")
    (pod,) = cluster.pods("pair")
    (prefill,) = (worker for worker in release.workers() if worker["role"] == "prefill")
    cluster.kubectl("exec", pod, "--", "sh", "-c", f"kill -STOP {prefill['pid']}")
    # The pod's own grace period is 435 s.
    eventually(
        "the restart", lambda: cluster.pods()[pod]["status"]["containerStatuses"][0]["restartCount"], 150
    )
    release.uninstall()
    assert restarts.take() == {pod: 1}


def start_outside_valkey(cluster, image):
    command = ["valkey-server", "--dir", "/tmp", "--requirepass", "outside"]
    cluster.kubectl(
        "run", "outside", f"--image={image}", "--port=6379", "--expose", "--command", "--", *command
    )
    cluster.kubectl("create", "secret", "generic", "outside", "--from-literal=url=redis://:outside@outside/1")


def test_a_colocated_worker_with_rdma_mounts_and_an_outside_valkey(cluster, release, images):
    if not cluster.local:
        pytest.skip("makes up a resource")
    cluster.offer("rdma/test", 1)
    start_outside_valkey(cluster, images["tools"])
    values = {
        "records": {"urlSecret": "outside"},
        "kvstore": {"replicas": 2},
        "mounts": [{"path": "/weights", "volume": {"configMap": {"name": "revision-1"}}}],
        "env": [{"name": "TMPDIR", "value": "/cache"}],
        "layout": "unified",
        "worker": {"rdma": {"resource": "rdma/test"}},
        "autoscaling": {"mode": "none"},
    }
    values["model"] = revision(0)["model"] | {"settings": {"load-roots": "/weights"}}
    release.install(values)
    cluster.helm("test", NAME)
    (worker,) = release.workers()
    status = cluster.kubectl("exec", worker["id"], "--", "cat", f"/proc/{worker['pid']}/status")
    assert "Uid:\t10001" in status
    assert f"CapEff:\t{1 << 14:016x}" in status
    # Only a process with the same capabilities may read another's variables.
    read = ["setpriv-ipc-lock", "--inh-caps=+ipc_lock", "--ambient-caps=+ipc_lock", "cat"]
    environment = cluster.kubectl("exec", worker["id"], "--", *read, f"/proc/{worker['pid']}/environ").split(
        "\0"
    )
    assert {"TMPDIR=/cache", "LD_LIBRARY_PATH=/usr/local/nvidia/lib64"} <= set(environment)
    assert any(line.startswith("PATH=") and "/usr/local/nvidia/bin" in line for line in environment)
    for component in ("tokenizer", "unified"):
        assert "config.json" in cluster.kubectl(
            "exec", f"deployment/{NAME}-{component}", "--", "ls", "/weights"
        )
    assert release.records("outside") == ["outside", "outside"]
    imports = "import cachetools, llguidance, numpy, pebble, PIL, valkey"
    cluster.kubectl("exec", f"deployment/{NAME}-tokenizer", "--", "python", "-c", imports)
