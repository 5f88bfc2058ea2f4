"""Gives a running mesh new weights from a trainer's process. Unlike the client, this imports torch.

Tensors have the names that they have in the checkpoint. Weights that are not sent stay as they are.
"""

import socket
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from .v1.admin_pb2 import Broadcast, SharedTensor, SharedTensors, TensorPart, UpdateWeightsRequest
from .weight_sync.broadcast import BACKENDS, TIMEOUT, join_group, ready_key
from .weight_sync.cuda_ipc import DriverError, share_allocation
from .weight_sync.tensor_parts import DTYPES, describe, part_bytes, part_starts

_POLL_SECONDS = 0.02


class Admin(Protocol):
    """The part of `kvbaton.client.Client` that is used here."""

    def update_weights(self, messages: Iterable[UpdateWeightsRequest]) -> str: ...
    def read_weight(self, name: str, *, worker: str = "") -> Iterator[TensorPart]: ...
    def status(self) -> Any: ...


def send_weights(client: Admin, tensors: Mapping[str, Tensor], version: str = "") -> str:
    """Send the tensors over gRPC. Returns the new version."""
    _check(tensors)

    def messages() -> Iterator[UpdateWeightsRequest]:
        label = version
        for name, tensor in tensors.items():
            whole = tensor.detach().contiguous()
            for start in part_starts(whole):
                part = TensorPart(
                    info=None if start else describe(name, whole), data=part_bytes(whole, start)
                )
                yield UpdateWeightsRequest(version=label, part=part)
                label = ""

    _finish_writing(tensors.values())  # gRPC reads them on a thread of its own, and so on another stream
    return client.update_weights(messages())


def broadcast_weights(
    client: Admin,
    tensors: Mapping[str, Tensor],
    *,
    host: str,
    port: int = 0,
    backend: str = "gloo",
    version: str = "",
) -> str:
    """Broadcast the tensors to all workers, which must reach this process at `host`. Returns the new version.

    With nccl, this process's current GPU and each worker's must all be different GPUs.
    """
    _check(tensors)
    if backend not in BACKENDS:
        raise ValueError(f"backend must be gloo or nccl, not {backend!r}")
    if backend == "nccl" and not torch.cuda.is_available():
        raise ValueError("backend nccl needs a GPU")
    size = 1 + sum(worker.state != "draining" for worker in client.status().workers)
    # Left alone, the store would listen on every interface.
    listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    address, port = listener.getsockname()[:2]
    store = dist.TCPStore(
        address,
        port,
        is_master=True,
        timeout=TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    infos = [describe(name, tensor) for name, tensor in tensors.items()]
    source = Broadcast(host=host, port=port, backend=backend, world_size=size, tensors=infos)
    caller = ThreadPoolExecutor(1)
    call = caller.submit(client.update_weights, [UpdateWeightsRequest(version=version, broadcast=source)])
    caller.shutdown(wait=False)
    try:
        if _workers_come(store, size, call):
            with join_group(store, backend, 0, size, address) as share:
                for tensor in tensors.values():
                    share(tensor.detach().to("cuda" if backend == "nccl" else "cpu").contiguous())
        return call.result()
    except RuntimeError as error:
        if wait([call], TIMEOUT.total_seconds()).done and (cause := call.exception()) not in (None, error):
            raise cause from error  # the server knows which worker failed, and why
        raise
    finally:
        store = None  # type: ignore[assignment]  # closing it frees the workers that still wait for the group


def share_weights(client: Admin, tensors: Mapping[str, Tensor], version: str = "") -> str:
    """Let workers on the same GPU copy the tensors by CUDA IPC. Returns the new version."""
    _check(tensors)
    if on_host := [name for name, tensor in tensors.items() if not tensor.is_cuda]:
        raise ValueError(f"{on_host[0]} is not on a GPU, so CUDA IPC cannot share it")
    held = {name: tensor.detach().contiguous() for name, tensor in tensors.items()}
    shared = []
    for name, tensor in held.items():
        try:
            handle, offset = share_allocation(tensor)
        except DriverError as error:
            raise ValueError(f"CUDA IPC cannot share {name} ({error}); is expandable_segments on?") from None
        shared.append(SharedTensor(info=describe(name, tensor), handle=handle, offset=offset))
    _finish_writing(held.values())
    return client.update_weights(
        [UpdateWeightsRequest(version=version, shared=SharedTensors(tensors=shared))]
    )


def read_weight(client: Admin, name: str, worker: str = "") -> Tensor:
    """One weight, in the type that the worker holds it in."""
    parts = iter(client.read_weight(name, worker=worker))
    first = next(parts)
    data = bytearray(first.data)
    for part in parts:
        data += part.data
    return torch.frombuffer(data, dtype=DTYPES[first.info.dtype]).view(list(first.info.shape))


def _check(tensors: Mapping[str, Tensor]) -> None:
    if not tensors:
        raise ValueError("there are no tensors to send")
    for name, tensor in tensors.items():
        if tensor.dtype not in DTYPES.values():
            raise ValueError(f"{name} is of type {tensor.dtype}; supported: {', '.join(DTYPES)}")


def _finish_writing(tensors: Iterable[Tensor]) -> None:
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.synchronize(device)


def _workers_come(store: dist.Store, size: int, call: Future[str]) -> bool:
    """Joining a group cannot be interrupted, so first see that no worker refuses."""
    while not store.check([ready_key(rank) for rank in range(1, size)]):
        if wait([call], _POLL_SECONDS).done:
            return False
    return size > 1
