"""Keeps a CUDA stream to some of a GPU's multiprocessors, with a green context. No setting of the card changes."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch


class Partition(NamedTuple):
    """A stream whose kernels run on so many multiprocessors. Other streams can use them too, when they are idle."""

    stream: torch.cuda.Stream
    multiprocessors: int

    @contextmanager
    def entered(self, after: "Partition | None" = None) -> Iterator[None]:
        """Kernels launched within are sized for it. They follow all that is queued here now, and in `after`."""
        self.stream.wait_stream(torch.cuda.current_stream())
        if after and after is not self:
            self.stream.wait_stream(after.stream)
        token = current.set(self)
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            current.reset(token)


current = ContextVar[Partition | None]("partition", default=None)


def can_divide(device: torch.device) -> bool:
    """Only whole Hopper GPUs are verified. A MIG slice has too few multiprocessors to gain."""
    if device.type != "cuda":
        return False
    card = torch.cuda.get_device_properties(device)
    return card.major == 9 and card.multi_processor_count > 100


def all_but(count: int, device: torch.device) -> Partition:
    """The multiprocessors that are left once `count` are set apart."""
    from cuda.bindings import driver

    from .hopper.nvrtc import checked

    card = checked(driver.cuDeviceGet(device.index))
    whole = checked(driver.cuDeviceGetDevResource(card, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
    error, _, _, rest = driver.cuDevSmResourceSplitByCount(1, whole, 0, count)
    checked((error,))
    description = checked(driver.cuDevResourceGenerateDesc([rest], 1))
    flags = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    context = checked(driver.cuGreenCtxCreate(description, card, flags))
    stream = checked(driver.cuGreenCtxStreamCreate(context, driver.CUstream_flags.CU_STREAM_NON_BLOCKING, 0))
    return Partition(torch.cuda.ExternalStream(int(stream), device), rest.sm.smCount)
