"""A real Valkey on loopback."""

import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

import pytest

from testing.served import free_port

PASSWORD = "s3cret/of@valkey"


def program() -> str:
    installed = Path(sys.prefix, "tools/valkey/bin/valkey-server")
    found = shutil.which(installed) or shutil.which("valkey-server") or shutil.which("redis-server")
    if found:
        return found
    if shutil.which("micromamba"):
        pytest.fail("valkey-server is not installed yet: `make test` does that")
    pytest.skip("needs micromamba, or valkey-server or redis-server on PATH")


class ValkeyServer:
    """Keeps its port and its data from `kill` to the next `start`."""

    def __init__(self, folder: Path, flags: tuple[str, ...]) -> None:
        self.port = free_port()
        self.url = f"valkey://:{quote(PASSWORD, safe='')}@127.0.0.1:{self.port}"
        self._log = folder / "valkey.log"
        self._command = [program(), "--bind", "127.0.0.1", "--port", str(self.port), "--dir", str(folder)]
        self._command += ["--requirepass", PASSWORD, "--appendonly", "yes", "--appendfsync", "always", *flags]

    def start(self) -> None:
        with self._log.open("w") as log:
            self.process = subprocess.Popen(self._command, stdout=log, stderr=log)
        deadline = time.monotonic() + 30
        while "Ready to accept connections" not in self._log.read_text():
            assert self.process.poll() is None and time.monotonic() < deadline, self._log.read_text()
            time.sleep(0.01)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


@contextmanager
def valkey_server(folder: Path, *flags: str) -> Iterator[ValkeyServer]:
    """Give the server's `url` to `--records`."""
    server = ValkeyServer(folder, flags)
    try:
        server.start()
        yield server
    finally:
        server.kill()
