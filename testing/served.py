"""Runs `kvbaton serve` on free loopback ports, for benchmarks and tests."""

import os
import random
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self, TypeVar

from prometheus_client.parser import text_string_to_metric_families

from kvbaton.client import Client
from kvbaton.v1.admin_pb2 import WorkerStatus

T = TypeVar("T")
KVBATON = (sys.executable, "-m", "kvbaton")


def free_ports(count: int) -> list[int]:
    """From below the ephemeral range, so that no connection takes one before its server binds it."""
    ports: list[int] = []
    for port in random.SystemRandom().sample(range(10_000, 32_768), 100 * count):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports.append(port)
        if len(ports) == count:
            break
    return ports


def free_port() -> int:
    return free_ports(1)[0]


def wait_until(condition: Callable[[], T], timeout: float = 60) -> T:
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"the condition did not come true in {timeout} s")
        time.sleep(0.05)
    return result


def metrics(address: str, admin_key: str = "") -> dict[str, float]:
    """Each sample's value by name, summed over its labels."""
    url, headers = (
        f"http://{address.removeprefix('http://')}/metrics",
        {"Authorization": f"Bearer {admin_key}"},
    )
    with urllib.request.urlopen(urllib.request.Request(url, headers=headers), timeout=10) as response:
        families = text_string_to_metric_families(response.read().decode())
    values: dict[str, float] = {}
    for family in families:
        for sample in family.samples:
            values[sample.name] = values.get(sample.name, 0) + sample.value
    return values


class Served:
    """A running `kvbaton serve`, as a context manager, with a client and its log.

    Prefill and decode workers split every request, unless the flags have `--handoff auto`.
    """

    def __init__(
        self,
        model: str | Path,
        *flags: object,
        environment: Mapping[str, str] | None = None,
        command: Sequence[str | Path] = KVBATON,
        log_path: Path | None = None,
    ) -> None:
        http_port, grpc_port = free_ports(2)
        self.model = str(model)
        self.url = f"http://127.0.0.1:{http_port}"
        self.address = f"127.0.0.1:{grpc_port}"
        self.client = Client(self.address)
        self.start_seconds = 0.0
        self._folder = tempfile.TemporaryDirectory(prefix="kvbaton-")
        self._log = log_path or Path(self._folder.name) / "log"
        arguments = [*command, "serve", model, "--http-port", http_port, "--grpc-port", grpc_port, *flags]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                list(map(str, arguments)),
                stdout=log,
                stderr=log,
                cwd=self._folder.name,
                env={
                    **os.environ,
                    "XDG_STATE_HOME": self._folder.name,
                    "KVBATON_HANDOFF": "always",
                    **(environment or {}),
                },
            )

    def __enter__(self) -> Self:
        began = time.monotonic()
        try:
            wait_until(lambda: "kvbaton is serving" in self.log or self.process.poll() is not None, 600)
            if self.process.poll() is not None:
                raise RuntimeError(f"kvbaton serve did not start:\n{self.log}")
        except BaseException:
            self.__exit__()
            raise
        self.start_seconds = time.monotonic() - began
        return self

    def __exit__(self, *_: object) -> None:
        self.client.close()
        self.process.send_signal(signal.SIGINT)
        self.process.wait(60)
        self._folder.cleanup()

    @property
    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def pids(self) -> dict[str, int]:
        """The latest process of each service, by name."""
        return {
            name: int(pid) for name, pid in re.findall(r"serve: started (\S+) as process (\d+)", self.log)
        }

    def workers(self) -> dict[str, WorkerStatus]:
        return {worker.id: worker for worker in self.client.status(timeout=30).workers}

    def ready(self) -> set[str]:
        return {name for name, worker in self.workers().items() if worker.state == "ready"}

    def pages_held(self) -> int:
        return sum(worker.pages_held for worker in self.workers().values())
