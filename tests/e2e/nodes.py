"""A mesh in two network namespaces. Node 1 of each worker is in the second, and all else in the first."""

import os
import re
from contextlib import contextmanager, suppress
from itertools import count

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from kvbaton.client import Client
from kvbaton.errors import RequestError
from testing.served import KVBATON, wait_until
from tests.e2e.namespaces import IPV4, Namespaces
from tests.e2e.probes import ON_CPU

STORE = ("--kvstore", "127.0.0.1:7000")
PATIENCE = 180


class Service:
    """A process that can be started again, with the log of its latest start."""

    def __init__(self, cluster, node, arguments, port=None):
        self._cluster, self._node, self._arguments, self._port = cluster, node, arguments, port
        cluster.services.append(self)
        self.start()

    def start(self):
        self._log = self._cluster.folder / f"{next(self._cluster.numbers)}.log"
        with self._log.open("w") as log:
            options = {"stdout": log, "stderr": log, "env": self._cluster.environment}
            self.process = self._cluster.net.start(self._node, *KVBATON, *self._arguments, **options)

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    @property
    def ranks(self):
        return {
            int(rank): int(pid) for rank, pid in re.findall(r"rank (\d+): running as process (\d+)", self.log)
        }

    def exit_code(self):
        return self.process.wait(PATIENCE)

    def logs(self, text):
        wait_until(lambda: text in self.log or self.process.poll() is not None, PATIENCE)
        assert text in self.log

    def health(self):
        """Whether it is alive, and whether it is ready."""
        with grpc.insecure_channel(self._cluster.net.forward(self._node, self._port)) as channel:
            checks = [
                HealthStub(channel).Check(HealthCheckRequest(service=each)) for each in ("liveness", "")
            ]
        return tuple(each.status == HealthCheckResponse.SERVING for each in checks)


class Cluster:
    def __init__(self, net, folder, model, addresses, variables):
        self.net, self.folder, self.model, self._addresses = net, folder, model, addresses
        self.services, self.numbers, self._ports = [], count(), count(7100)
        self._master_ports = {}
        # Left alone, UCX would see one machine, and copy between the processes' memory.
        own = {"XDG_STATE_HOME": str(folder), "KVBATON_MESH_TOKEN": "secret", "UCX_TLS": "tcp"}
        self.environment = os.environ | own | variables
        Service(self, 0, ["kvstore", "--port", 7000])
        Service(self, 0, ["scheduler", "--port", 7001, *STORE, "--handoff", "always"])
        Service(self, 0, ["tokenizer", model, "--scheduler", "127.0.0.1:7001", "--skip-tokenizer"])
        self.client, self.url = Client(net.forward(0, 50051)), net.forward(0, 8000)

    def worker(self, name, *flags, node=0, model=None):
        role, port = {"p": "prefill", "d": "decode", "u": "unified"}[name[0]], next(self._ports)
        usual = ["--id", name, "--role", role, "--port", port, *STORE, *ON_CPU, "--kv-tokens", 4096]
        host = ["--host", "0.0.0.0" if self._addresses == IPV4 else "::"]
        if "--nnodes" not in flags:
            host = ["--host", self._addresses[0]]
        return Service(self, node, ["worker", model or self.model, *usual, *host, *flags], port)

    def node(self, name, node, *flags, model=None):
        port = self._master_ports.setdefault(name, next(self._ports))
        meeting = (
            "--nnodes",
            2,
            "--node-rank",
            node,
            "--master-addr",
            self._addresses[0],
            "--master-port",
            port,
        )
        return self.worker(name, *meeting, *flags, node=node, model=model)

    def group(self, name, *flags):
        return [self.node(name, node, *flags) for node in (0, 1)]

    def workers(self):
        with suppress(RequestError):
            return {worker.id: worker for worker in self.client.status(timeout=30).workers}
        return {}

    def wait_for(self, *names):
        """Until these workers, and no others, are ready."""
        running = [each for each in self.services if each.process.poll() is None]

        def ready():
            assert all(each.process.poll() is None for each in running)
            return {name: each.state for name, each in self.workers().items()} == dict.fromkeys(
                names, "ready"
            )

        wait_until(ready, PATIENCE)


@contextmanager
def cluster_of(model, folder, addresses=IPV4, **variables):
    with Namespaces() as net:
        cluster = Cluster(net, folder, model, addresses, variables)
        try:
            yield cluster
        finally:
            cluster.client.close()
            print(*(path.read_text(errors="replace") for path in sorted(folder.glob("*.log"))), sep="\n")
