"""Divides a GPU's multiprocessors between two CUDA streams, with green contexts. No setting of the card changes."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

import torch

from kvbaton.errors import StartupError


class Partition(NamedTuple):
    """A stream whose kernels run on so many multiprocessors alone. So do the CUDA graphs captured on it."""

    stream: torch.cuda.Stream
    multiprocessors: int

    @contextmanager
    def entered(self, after: "Partition | None" = None, *, awaited: bool = False) -> Iterator[None]:
        """Kernels launched within are sized for it. They follow what is queued here now, and in `after`.

        If `awaited`, what is queued here later follows them.
        """
        outside = torch.cuda.current_stream()
        self.stream.wait_stream(outside)
        if after:
            self.stream.wait_stream(after.stream)
        token = current.set(self)
        _size_cublas(self.multiprocessors)
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            _size_cublas(0)
            current.reset(token)
        if awaited:
            outside.wait_stream(self.stream)


current = ContextVar[Partition | None]("partition", default=None)


def check_divisible(device: torch.device) -> None:
    """The divisions are sized for whole Hopper GPUs, and not for a MIG slice."""
    card = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    if not (card and card.major == 9 and card.multi_processor_count > 100):
        raise StartupError(f"--side-by-side needs a whole H100 or H200, not {card.name if card else 'a CPU'}")


@cache
def divide(device: torch.device, count: int) -> tuple[Partition, Partition]:
    """So many multiprocessors, a multiple of 8, and all the others."""
    from cuda.bindings import driver

    from .hopper.nvrtc import checked

    card = checked(driver.cuDeviceGet(device.index))
    whole = checked(driver.cuDeviceGetDevResource(card, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
    error, (part,), _, rest = driver.cuDevSmResourceSplitByCount(1, whole, 0, count)
    checked((error,))

    def partition(resource: Any) -> Partition:
        description = checked(driver.cuDevResourceGenerateDesc([resource], 1))
        flags = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
        context = checked(driver.cuGreenCtxCreate(description, card, flags))
        stream = checked(
            driver.cuGreenCtxStreamCreate(context, driver.CUstream_flags.CU_STREAM_NON_BLOCKING, 0)
        )
        return Partition(torch.cuda.ExternalStream(int(stream), device), resource.sm.smCount)

    return partition(part), partition(rest)


def _size_cublas(multiprocessors: int) -> None:
    """0 is the whole GPU. Torch has no call for this."""
    _cublas().cublasSetSmCountTarget(ctypes.c_void_p(torch.cuda.current_blas_handle()), multiprocessors)


@cache
def _cublas() -> ctypes.CDLL:
    return ctypes.CDLL(f"libcublas.so.{str(torch.version.cuda).partition('.')[0]}")
