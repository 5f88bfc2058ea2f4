"""A `torch.distributed` group that lasts for one update of the weights, and leaves the default group alone."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

BACKENDS = ("gloo", "nccl")
TIMEOUT = timedelta(seconds=60)  # to meet, and for each tensor


def ready_key(rank: int) -> str:
    """A worker sets this in the store once it has accepted the update and is about to join."""
    return f"kvbaton/ready/{rank}"


@contextmanager
def join_group(
    store: dist.Store, backend: str, rank: int, size: int, address: str
) -> Iterator[Callable[[Tensor], None]]:
    """Yields the call that broadcasts a tensor from rank 0. `address` is this host's, as its peers know it."""
    kind: Any = getattr(dist, "ProcessGroupNCCL" if backend == "nccl" else "ProcessGroupGloo")
    options = kind.Options() if backend == "nccl" else kind._Options()
    options._timeout = TIMEOUT
    if backend == "gloo":  # left alone, gloo listens wherever the host's name resolves to
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
        options._devices = [
            kind.create_device(**{"interface": interface} if interface else {"hostname": address})
        ]
    group = kind(store, rank, size, options)

    def share(tensor: Tensor) -> None:
        # gloo has no FP8. Other types stay as they are, for senders that do not use this code.
        group.broadcast(tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor, 0).wait(TIMEOUT)

    try:
        yield share
    except BaseException:
        group.abort()
        raise
    else:
        group.shutdown()
    finally:
        group = None  # a traceback would keep it, and its peers would not see the connection close
