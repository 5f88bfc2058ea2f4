"""Where the ranks of a worker find each other, and on which network they then listen."""

import os
import socket
from datetime import timedelta

import psutil
import torch.distributed as dist

TIMEOUT = timedelta(hours=1)  # ranks load at their own pace; the worker has shorter limits for steps
LOOPBACK = "127.0.0.1"


def file_store(descriptor: int, ranks: int) -> dist.Store:
    """For ranks on one node, which have all inherited the file."""
    return dist.FileStore(f"/proc/self/fd/{descriptor}", ranks)


def serve_store(address: str) -> dist.TCPStore:
    """On a free port, so that no rank of an earlier start finds it. Left alone, torch listens on every interface."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, 0), family=family)
    port = listener.getsockname()[1]
    return dist.TCPStore(
        address, port, None, True, TIMEOUT, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def join_store(address: str, port: int) -> dist.Store:
    store = dist.TCPStore(address, port, timeout=timedelta(seconds=60))  # it is listening already
    store.set_timeout(TIMEOUT)
    return store


def keep_nccl_on(address: str) -> None:
    """Left alone, NCCL's sockets take the first interface that is not loopback. The operator's choice stands."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == address for each in addresses) and "NCCL_SOCKET_IFNAME" not in os.environ:
            os.environ["NCCL_SOCKET_IFNAME"] = f"={name}"
            os.environ.setdefault("NCCL_SOCKET_FAMILY", "AF_INET6" if ":" in address else "AF_INET")
