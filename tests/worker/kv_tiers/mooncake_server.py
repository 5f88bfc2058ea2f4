"""A real Mooncake Store for tests: a master and one store node, which call each other on loopback."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from ctypes.util import find_library
from importlib.util import find_spec
from pathlib import Path

import pytest

from testing.served import free_ports, wait_until

needs_mooncake = pytest.mark.skipif(
    not (find_spec("mooncake") and find_library("ibverbs")), reason="needs kvbaton[mooncake] and libibverbs"
)


class Server:
    """One of Mooncake's programs. It can be killed and started again, on the same port."""

    def __init__(self, port, program, *flags):
        self.port, self._command = port, [Path(sys.executable).with_name(program), *flags]
        self.process = None

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        wait_until(self._listens, 30)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def freeze(self):
        """Returns once all its threads have stopped."""
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)

    def _listens(self):
        assert self.process.poll() is None, self._command
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


class Store:
    def __init__(self, mib, master_flags):
        port, self.admin_port, node_port = free_ports(3)
        self.url = f"mooncake://127.0.0.1:{port}"
        self.master = Server(
            port,
            "mooncake_master",
            *("--rpc_address=127.0.0.1", f"--rpc_port={port}", "--rpc_thread_num=2"),
            *("--metrics_host=127.0.0.1", f"--metrics_port={self.admin_port}", *master_flags),
        )
        self.node = Server(
            node_port,
            "mooncake_client",
            *("--host=127.0.0.1", f"--port={node_port}", f"--master_server_address=127.0.0.1:{port}"),
            *("--metadata_server=P2PHANDSHAKE", f"--global_segment_size={mib}MB"),
        )


@contextmanager
def mooncake_store(*master_flags, mib=64):
    """Yields a `Store`, whose `url` is for `--shared-cache`. Mark the test with `needs_mooncake`."""
    store = Store(mib, master_flags)
    try:
        store.master.start()
        store.node.start()
        yield store
    finally:
        store.node.kill()
        store.master.kill()
