import re

import pytest

from kvbaton.errors import StartupError
from kvbaton.worker.kv_transfer.rdma_devices import choose_rdma_ports, net_devices
from kvbaton.worker.kv_transfer.ucx_log import read_path
from tests.worker.kv_transfer.sysfs import Machine

SWITCH, FAR_SWITCH = "pci0000:10/0000:10:01.0/0000:11:00.0", "pci0000:90/0000:90:01.0/0000:91:00.0"


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.fixture
def two_sockets(machine):
    machine.gpu(f"{SWITCH}/0000:19:00.0")
    machine.gpu(f"{FAR_SWITCH}/0000:9b:00.0", 1)
    machine.gpu("pci0000:c0/0000:c0:01.0/0000:c1:00.0", 1)
    machine.card("mlx5_0", "pci0000:10/0000:10:02.0/0000:20:00.0")
    machine.card("mlx5_1", f"{SWITCH}/0000:1a:00.0")
    machine.card("mlx5_2", "pci0000:90/0000:90:02.0/0000:a0:00.0", 1)
    machine.card("mlx5_3", f"{FAR_SWITCH}/0000:9c:00.0", 1, state="1: DOWN")
    return machine


def chosen(machine, gpu, named=None):
    return [port.name for port in choose_rdma_ports(named, gpu, machine.root)]


@pytest.mark.parametrize(
    ("gpu", "port"),
    [("0000:19:00.0", "mlx5_1:1"), ("0000:9B:00.0", "mlx5_2:1"), ("0000:c1:00.0", "mlx5_2:1")],
)
def test_the_nearest_active_port_is_chosen(two_sockets, gpu, port):
    assert chosen(two_sockets, gpu) == [port]


def test_a_port_that_the_container_was_not_given_is_passed_over(two_sockets):
    two_sockets.withhold("mlx5_1")
    assert chosen(two_sockets, "0000:19:00.0") == ["mlx5_0:1"]


def test_a_named_device_is_used_or_refused(two_sockets):
    assert chosen(two_sockets, "0000:9b:00.0", "mlx5_0") == ["mlx5_0:1"]
    with pytest.raises(StartupError, match="mlx5_3 cannot be used: its link is not active"):
        chosen(two_sockets, None, "mlx5_3")
    with pytest.raises(StartupError, match="usable: mlx5_1:1, mlx5_0:1, mlx5_2:1"):
        chosen(two_sockets, None, "mlx5_9")


@pytest.mark.parametrize(
    ("gpus", "cards", "shares"),
    [
        (2, 2, [[0], [1]]),
        (4, 2, [[0], [1], [0], [1]]),
        (2, 4, [[0, 2], [1, 3]]),
        (12, 12, [[each] for each in range(12)]),
    ],
)
@pytest.mark.parametrize("parent", [SWITCH, "pci0000:00"])  # a virtual machine may show no switches
def test_equally_near_cards_are_shared_out_evenly(machine, parent, gpus, cards, shares):
    """Each answer comes from a call of its own, as it does in ranks and pods that know only their GPU."""
    machine.nvswitch(f"{parent}/0000:12:00.0")
    ids = [machine.gpu(f"{parent}/0000:2{each:x}:00.0") for each in range(gpus)]
    for each in range(cards):
        machine.card(f"mlx5_{each}", f"{parent}/0000:3{each:x}:00.0")
    assert [chosen(machine, gpu) for gpu in ids] == [[f"mlx5_{each}:1" for each in share] for share in shares]


def test_a_gpu_with_a_choice_leaves_another_its_only_near_card(machine):
    far, near = machine.gpu("pci0000:00/0000:01:00.0"), machine.gpu(f"{SWITCH}/0000:19:00.0")
    machine.card("mlx5_0", f"{SWITCH}/0000:1a:00.0")
    machine.card("mlx5_1", f"{FAR_SWITCH}/0000:9c:00.0")
    assert (chosen(machine, near), chosen(machine, far)) == (["mlx5_0:1"], ["mlx5_1:1"])


@pytest.mark.parametrize("other", [{"gbits": 25}, {"layer": "Ethernet"}, {"driver": "bnxt_en"}])
def test_no_gpu_is_moved_to_a_card_of_another_network(machine, other):
    ids = [machine.gpu(f"{SWITCH}/0000:2{each}:00.0") for each in range(2)]
    machine.card("other_0", f"{SWITCH}/0000:30:00.0", **other)
    machine.card("mlx5_1", f"{SWITCH}/0000:31:00.0")
    assert [chosen(machine, gpu) for gpu in [*ids, None]] == [["mlx5_1:1"]] * 3


@pytest.mark.parametrize(
    ("driver", "used", "said"), [("ice", False, "move by tcp.*not ice"), ("efa", True, "srd.*libfabric")]
)
def test_a_worker_says_what_it_gets_from_another_makers_card(
    machine, monkeypatch, caplog, driver, used, said
):
    monkeypatch.delenv("UCX_NET_DEVICES", raising=False)
    machine.card("card0", f"{SWITCH}/0000:30:00.0", driver=driver)
    assert ("card0:1" in net_devices("192.0.2.1", None, None, machine.root).split(",")) == used
    assert re.search(said, caplog.text)


def test_ucx_stays_on_loopback_with_the_worker(monkeypatch):
    monkeypatch.delenv("UCX_NET_DEVICES", raising=False)
    assert net_devices("127.0.0.1", None, None) == "lo"


def table(operation, *rows):
    lines = [
        "+---+",
        "| ucp_context_0 intra-node cfg#1 |",
        f"| {operation} |",
        "| Range | Description | Config |",
    ]
    return [f"[1.0] [vm:1 :0]   {line}" for line in (*lines, *(f"| {row} |" for row in rows), "+---+")]


@pytest.mark.parametrize(
    ("protocol", "config", "path"),
    [
        ("zero-copy", "cuda_ipc/cuda", "cuda_ipc"),
        ("software emulation", "tcp/lo", "tcp"),
        ("zero-copy", "50% on rc_mlx5/mlx5_0:1/path0 and 50% on rc_mlx5/mlx5_0:1/path1", "rdma"),
        ("zero-copy", "srd/rdmap16s27:1", "rdma"),
        ("zero-copy", "cuda_copy/cuda, tcp/eth0", "tcp"),
        ("software emulation", "rc_mlx5/mlx5_0:1", "emulated"),
        ("software emulation", "posix/memory", "emulated"),
        ("rndv cuda_copy, zero-copy read from remote, frag host", "rc_mlx5/mlx5_0:1", "emulated"),
    ],
)
def test_the_path_is_that_of_the_largest_reads_into_our_kind_of_memory(protocol, config, path):
    read = "remote memory read by ucp_get*(multi) into {} from cuda/dev[0]"
    lines = [
        *table(
            read.format("cuda/GPU0"), "0..64 | copy-out | sysv/memory", f"65..inf | {protocol} | {config}"
        ),
        *table(read.format("host memory"), "0..inf | zero-copy | cma/memory"),
        *table("remote memory write by ucp_put* from cuda/GPU0 to cuda", "0..inf | zero-copy | posix/memory"),
    ]
    assert (read_path(lines, "cuda"), read_path(lines, "host"), read_path([], "cuda")) == (path, "cma", None)
