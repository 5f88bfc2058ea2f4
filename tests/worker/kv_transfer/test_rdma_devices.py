import pytest

from kvbaton.errors import StartupError
from kvbaton.worker.kv_transfer.rdma_devices import choose_rdma_port, net_devices
from kvbaton.worker.kv_transfer.ucx_log import read_path

DEVICES = {
    "0000:19:00.0": ("pci0000:10/0000:10:01.0/0000:11:00.0", 0),
    "0000:9b:00.0": ("pci0000:90/0000:90:01.0/0000:91:00.0", 1),
    "0000:c1:00.0": ("pci0000:c0/0000:c0:01.0", 1),
    "mlx5_0": ("pci0000:10/0000:10:02.0", 0),
    "mlx5_1": ("pci0000:10/0000:10:01.0/0000:11:00.0", 0),
    "mlx5_2": ("pci0000:90/0000:90:02.0", 1),
    "mlx5_3": ("pci0000:90/0000:90:01.0/0000:91:00.0", 1),
}


@pytest.fixture
def root(tmp_path):
    (tmp_path / "dev/infiniband").mkdir(parents=True)
    (tmp_path / "sys/bus/pci/devices").mkdir(parents=True)
    for name, (bridges, numa) in DEVICES.items():
        device = tmp_path / "sys/devices" / bridges / name
        device.mkdir(parents=True)
        (device / "numa_node").write_text(f"{numa}\n")
        if name.startswith("mlx5"):
            port = tmp_path / "sys/class/infiniband" / name / "ports/1"
            port.mkdir(parents=True)
            (port / "state").write_text("1: DOWN\n" if name == "mlx5_3" else "4: ACTIVE\n")
            (port.parents[1] / "device").symlink_to(device)
            (device / f"infiniband_verbs/uverbs{name[-1]}").mkdir(parents=True)
            (tmp_path / f"dev/infiniband/uverbs{name[-1]}").touch()
        else:
            (tmp_path / "sys/bus/pci/devices" / name).symlink_to(device)
    return tmp_path


@pytest.mark.parametrize(
    ("gpu", "port"),
    [("0000:19:00.0", "mlx5_1:1"), ("0000:9B:00.0", "mlx5_2:1"), ("0000:c1:00.0", "mlx5_2:1")],
)
def test_the_nearest_active_port_is_chosen(root, gpu, port):
    assert choose_rdma_port(None, gpu, root) == port


def test_a_port_that_the_container_was_not_given_is_passed_over(root):
    (root / "dev/infiniband/uverbs1").unlink()
    assert choose_rdma_port(None, "0000:19:00.0", root) == "mlx5_0:1"


def test_a_named_device_is_used_or_refused(root):
    assert choose_rdma_port("mlx5_0", "0000:9b:00.0", root) == "mlx5_0:1"
    with pytest.raises(StartupError, match="mlx5_3 is not active here; active: mlx5_0:1, mlx5_1:1, mlx5_2:1"):
        choose_rdma_port("mlx5_3", None, root)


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
    ("config", "path"),
    [
        ("cuda_ipc/cuda", "cuda_ipc"),
        ("tcp/lo", "tcp"),
        ("50% on rc_mlx5/mlx5_0:1/path0 and 50% on rc_mlx5/mlx5_0:1/path1", "rdma"),
        ("cuda_copy/cuda, tcp/eth0", "tcp"),
    ],
)
def test_the_path_is_that_of_the_largest_reads_into_our_kind_of_memory(config, path):
    read = "remote memory read by ucp_get*(multi) into {} from cuda/dev[0]"
    lines = [
        *table(read.format("cuda/GPU0"), "0..64 | copy-out | sysv/memory", f"65..inf | zero-copy | {config}"),
        *table(read.format("host memory"), "0..inf | zero-copy | cma/memory"),
        *table("remote memory write by ucp_put* from cuda/GPU0 to cuda", "0..inf | zero-copy | posix/memory"),
    ]
    assert (read_path(lines, "cuda"), read_path(lines, "host"), read_path([], "cuda")) == (path, "cma", None)
