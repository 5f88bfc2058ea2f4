import os
import re
import resource
import subprocess
from types import SimpleNamespace

import pytest

from kvbaton.worker.doctor import machine as examining
from kvbaton.worker.doctor.findings import Level
from kvbaton.worker.doctor.machine import Gpu, examine
from testing.served import KVBATON, free_port
from tests.worker.kv_transfer.sysfs import Machine

SWITCH = "pci0000:10/0000:10:01.0/0000:11:00.0"
NO_CAPABILITIES, IPC_LOCK = "CapEff:\t0000000000000000\n", "CapEff:\t0000000000004000\n"


@pytest.fixture
def node(tmp_path, monkeypatch):
    """A node with two GPUs and two cards under one switch, and nothing wrong."""
    node = Machine(tmp_path)
    node.gpus = [Gpu("H100", node.gpu(f"{SWITCH}/0000:2{each}:00.0"), 1 << 36, 1 << 36) for each in range(2)]
    for each in range(2):
        node.card(f"mlx5_{each}", f"{SWITCH}/0000:3{each}:00.0")
    for folder in ("dev/shm", "proc/self", "sys/module/nvidia_peermem"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "proc/self/status").write_text(IPC_LOCK)
    node.cuda, node.shm = 13000, 1 << 33
    node.limits = {resource.RLIMIT_MEMLOCK: 1 << 23, resource.RLIMIT_NOFILE: 1 << 20}
    monkeypatch.setattr(examining, "_list_gpus", lambda: (node.gpus, node.cuda))
    monkeypatch.setattr(examining, "version", lambda _: "2.13.0")
    monkeypatch.setattr(examining, "find_library", lambda _: None)
    monkeypatch.setattr(examining.resource, "getrlimit", lambda kind: (node.limits[kind],) * 2)
    monkeypatch.setattr(examining.shutil, "disk_usage", lambda _: SimpleNamespace(free=node.shm))
    return node


def test_a_sound_node_has_no_finding_but_ok(node):
    findings = list(examine(None, node.root))
    assert {each.level for each in findings} == {Level.OK}
    assert [each.fact for each in findings if each.subject == "GPU 1"] == [
        "H100 at 0000:21:00.0, 64.0 of 64.0 GiB free",
        "uses mlx5_1:1, under the same PCI switch",
    ]


def only_card(**options):
    def change(node):
        node.withhold("mlx5_0")
        node.withhold("mlx5_1")
        node.card("only", f"{SWITCH}/0000:40:00.0", **options)

    return change


@pytest.mark.parametrize(
    ("fault", "subject", "remedy"),
    [
        (lambda node: (node.root / "proc/self/status").write_text(NO_CAPABILITIES), "memlock", "IPC_LOCK"),
        (lambda node: (node.root / "sys/module/nvidia_peermem").rmdir(), "GPUDirect", "nvidia_peermem"),
        (lambda node: node.limits.update({resource.RLIMIT_NOFILE: 1024}), "open files", "ulimit -n"),
        (lambda node: setattr(node, "shm", 64 << 20), "shared memory", "--shm-size"),
        (lambda node: setattr(node, "cuda", 12080), "driver", "580"),
        (only_card(state="2: INIT"), "only:1", "subnet manager"),
        (only_card(driver="ice"), "only:1", "layout: pair"),
        (only_card(driver="efa"), "only:1", "ibverbs-providers"),
        (only_card(driver="ice"), "mlx5_0:1", "worker.rdma"),
    ],
)
def test_each_fault_is_a_warning_with_its_remedy(node, fault, subject, remedy):
    fault(node)
    warnings = {each.subject: each.remedy for each in examine(None, node.root) if each.level is Level.WARN}
    assert remedy in warnings[subject]


def test_another_pods_card_is_no_warning(node):
    node.withhold("mlx5_0")
    assert max(each.level for each in examine(None, node.root)) is Level.NOTE


def doctor(*flags, **environment):
    """Returns the exit status, the level and path of each measurement, and the output."""
    command = ["prlimit", "--nofile=4096:", *KVBATON, "doctor", *flags]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    print(result.stdout, result.stderr)
    found = re.findall(r"^(\w+) +(?:link|fallback) +(\w+), ([\d.]+) GB/s", result.stdout, re.MULTILINE)
    assert all(float(speed) > 0 for *_, speed in found)
    return result.returncode, [each[:2] for each in found], result.stdout + result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("environment", "status", "links"),
    [
        ({}, 0, [("ok", "cma"), ("ok", "grpc")]),
        ({"UCX_TLS": "tcp", "KVBATON_TRANSPORT": "ucx"}, 3, [("warn", "tcp")]),
        # UCX's log names posix as the lane, though the owner's CPU copies every byte into messages.
        ({"UCX_TLS": "posix,tcp", "UCX_MM_ERROR_HANDLING": "y"}, 3, [("warn", "emulated"), ("ok", "grpc")]),
        ({"KVBATON_TRANSPORT": "grpc"}, 0, [("note", "grpc")]),
    ],
)
def test_it_measures_the_path_that_two_local_workers_would_take(environment, status, links):
    assert doctor("--device", "cpu", **environment)[:2] == (status, links)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--peer", "127.0.0.1:{port}"], "Run `kvbaton doctor --listen PORT` there"),
        (["--peer", "somewhere"], "--peer takes host:port"),
        (["--listen", "70000"], "--listen takes a port"),
        (["--listen", "0", "--host", "::"], "--mesh-token is required"),
    ],
)
def test_what_cannot_be_measured_fails(flags, words):
    status, links, output = doctor("--device", "cpu", *(each.format(port=free_port()) for each in flags))
    assert (status, links) == (1, [])
    assert words in output
    assert "Traceback" not in output


@pytest.mark.gpu
def test_it_finds_the_gpu_and_cuda_ipc():
    import torch

    status, links, output = doctor()
    assert links == [("ok", "cuda_ipc"), ("ok", "grpc")]
    assert torch.cuda.get_device_name(0) in output
    assert "into GPU memory" in output
    assert status in (0, 3)  # the machine's own limits may earn a warning
