"""Services on two hosts that have only IPv6: network namespaces, joined to each other and to nothing else."""

import json
import os
import re
import sys
from functools import partial
from pathlib import Path
from subprocess import PIPE

import pytest

from testing.oracle import greedy
from testing.served import KVBATON, wait_until
from tests.e2e.namespaces import IPV6, Namespaces
from tests.e2e.probes import ON_CPU
from tests.rpc.certificates import issue, mount
from tests.worker.kv_tiers.mooncake_server import needs_mooncake

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
PROMPT = list(range(100, 140))
ASK = """
import json, sys
from openai import OpenAI
from kvbaton.client import Client
from testing.served import metrics

host, prompt = sys.argv[1], json.loads(sys.argv[2])
with Client(f"{host}:50051", admin_key="admin") as client:
    tokens = list(client.generate(prompt, max_tokens=10, temperature=0, ignore_eos=True).token_ids)
    decode = next(each for each in client.status().workers if each.role == "decode")
api = OpenAI(base_url=f"http://{host}:8000/v1", api_key="none")
usage = api.completions.create(model=api.models.list().data[0].id, prompt=prompt, max_tokens=1).usage
moved = metrics(f"{host}:9004")["kvbaton_transfer_bytes_total"]
print(json.dumps([tokens, decode.address, decode.transport, usage.total_tokens, moved > 0]))
"""


class Host:
    def __init__(self, namespaces, node, folder):
        self.address, self.ip = IPV6[node], partial(namespaces.ip, node)
        self._start = partial(namespaces.start, node)
        self.environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
        # Both hosts are in one PID namespace, where UCX would not use the network.
        self.environment |= {"UCX_TLS": "tcp", "KVBATON_MESH_TOKEN_FILE": str(folder / "tokens")}
        self.ip("-4 address flush up")
        # Both changes are to the host's own namespaces.
        self.run("mount", "--bind", folder / "hosts", "/etc/hosts")
        self.run("sh", "-c", "echo 1 >/proc/sys/net/ipv6/bindv6only")

    def start(self, *command, **options):
        return self._start("env", f"--chdir={ROOT}", *command, env=self.environment, text=True, **options)

    def run(self, *command, status=0):
        """Returns its output, or None if it failed and `status` is None."""
        output, _ = (process := self.start(*command, stdout=PIPE)).communicate(timeout=120)
        if status is None and process.returncode:
            return None
        assert process.returncode == (status or 0), output
        return output

    def listeners(self):
        return [line.split()[3] for line in self.run("ss", "-ltnH").splitlines()]


@pytest.fixture
def hosts(tmp_path):
    (tmp_path / "tokens").write_text("secret\n")
    (tmp_path / "hosts").write_text(f"::1 localhost\n{IPV6[0]} first\n")
    with Namespaces() as namespaces:
        yield [Host(namespaces, node, tmp_path) for node in (0, 1)]


@pytest.mark.parametrize(("tls", "path"), [(False, "tcp"), (True, "grpc")])
def test_a_split_mesh_hands_off_over_ipv6_and_under_tls_keeps_ucx_off_the_network(
    hosts, tiny, tmp_path, tls, path
):
    first, second = hosts
    files = mount(tmp_path / "tls", issue(tmp_path, "mesh")) if tls else {}
    for host in hosts:
        host.environment |= {f"KVBATON_{name.upper()}": file for name, file in files.items()}
        host.environment |= {"KVBATON_HOST": "::", "KVBATON_ADVERTISE_HOST": host.address}

    def service(host, number, *flags):
        return host.start(*KVBATON, *flags, "--port", 7000 + number, "--metrics-port", 9000 + number)

    service(first, 1, "kvstore", "--records", tmp_path / "records")
    service(first, 2, "scheduler", "--kvstore", "[fd99::1]:7001", "--handoff", "always")
    for host, number, role in ((first, 3, "prefill"), (second, 4, "decode")):
        service(host, number, "worker", tiny, *ON_CPU, "--role", role, "--kvstore", "first:7001")
    flags = "--scheduler", "[fd99::1]:7002", "--min-workers", 2, "--admin-key", "admin"
    second.start(*KVBATON, "tokenizer", tiny, *flags)
    health = "curl --silent --fail --globoff --output /dev/null http://[fd99::2]:8000/health"
    wait_until(lambda: first.run(*health.split(), status=None) is not None, 240)

    expected = [greedy(tiny, PROMPT, 10), "[fd99::2]:7004", path, len(PROMPT) + 1, True]
    assert json.loads(first.run(sys.executable, "-c", ASK, "[fd99::2]", PROMPT)) == expected
    ucx = {each.rpartition(":")[0] for each in second.listeners() if not each.startswith("*:")}
    assert ucx == {"[::1]" if tls else "[fd99::2]"}

    second.ip("address add 127.0.0.1/8 dev lo")  # the same listeners serve IPv4
    assert json.loads(second.run(sys.executable, "-c", ASK, "127.0.0.1", PROMPT)) == expected


def test_two_doctors_measure_between_the_hosts(hosts):
    first, second = hosts
    for number, host in enumerate(hosts, 1):  # IPv4 addresses that lead nowhere, which UCX would prefer
        host.ip(f"address add 192.0.2.{number}/32 dev wire")
    doctor = *KVBATON, "doctor", "--device", "cpu"
    listener = first.start(*doctor, "--host", first.address, "--listen", 7000, stdout=PIPE)
    assert "waiting for: kvbaton doctor --peer [fd99::1]:7000\n" in listener.stdout
    output = second.run(*doctor, "--peer", "first:7000", status=3)
    assert re.findall(r"(\w+), [\d.]+ GB/s from first:7000", output) == ["tcp", "grpc"]
    assert listener.wait(60) in (0, 3)  # the machine's own limits may earn a warning


STORE = """
from contextlib import closing
from kvbaton.worker.kv_tiers.mooncake import MooncakeStorage
from tests.worker.kv_tiers.pages import PAGE_BYTES, SCOPE, read, write

with closing(MooncakeStorage("mooncake://[fd99::1]:50051", "fd99::2", PAGE_BYTES)) as storage:
    storage.open(SCOPE)
    write(storage, [1, 2])
    print(read(storage, [1, 2, 3]))
"""


@needs_mooncake
def test_pages_are_stored_in_mooncake_over_ipv6(hosts):
    first, second = hosts
    programs = Path(sys.executable).parent
    first.environment["MC_USE_IPV6"] = "1"  # a worker sets this for its own client
    first.start(programs / "mooncake_master", "--rpc_address=::", "--rpc_port=50051", "--rpc_thread_num=2")
    wait_until(lambda: ":50051" in str(first.listeners()))
    first.start(
        *(programs / "mooncake_client", "--host=fd99::1", "--port=50052", "--global_segment_size=64MB"),
        *("--master_server_address=[fd99::1]:50051", "--metadata_server=P2PHANDSHAKE"),
    )
    wait_until(lambda: ":50052" in str(first.listeners()))
    assert second.run(sys.executable, "-c", STORE) == "[1, 2]\n"
