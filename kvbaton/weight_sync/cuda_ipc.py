"""Plain CUDA IPC handles, through the driver API. Torch's own way to share a tensor would unpickle."""

import ctypes
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

_HANDLE_BYTES = 64  # the bindings give a handle's address, but not its bytes


class DriverError(RuntimeError):
    """A call to the CUDA driver has failed."""


def share_allocation(tensor: Tensor) -> tuple[bytes, int]:
    """The handle of the allocation that a tensor lies in, and the tensor's offset there."""
    with _driver_on(tensor.device) as driver:
        base, _ = _checked(driver.cuMemGetAddressRange, tensor.data_ptr())
        (handle,) = _checked(driver.cuIpcGetMemHandle, base)
    return ctypes.string_at(handle.getPtr(), _HANDLE_BYTES), tensor.data_ptr() - int(base)


def open_allocation(handle: bytes, device: torch.device) -> Tensor:
    """Another process's allocation, as uint8. The handle is closed with the last view of it."""
    if len(handle) != _HANDLE_BYTES:
        raise DriverError(f"it has {len(handle)} bytes, not {_HANDLE_BYTES}")
    return torch.as_tensor(_Mapping(handle, device), device=device)


class _Mapping:
    def __init__(self, data: bytes, device: torch.device) -> None:
        with _driver_on(device) as driver:
            handle, flags = driver.CUipcMemHandle(), driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
            ctypes.memmove(handle.getPtr(), data, _HANDLE_BYTES)
            pointer = int(*_checked(driver.cuIpcOpenMemHandle, handle, flags.value))
            weakref.finalize(self, _close, pointer, device).atexit = False
            base, size = _checked(driver.cuMemGetAddressRange, pointer)
        self.__cuda_array_interface__ = {
            "shape": (int(base) + size - pointer,),
            "typestr": "|u1",
            "data": (pointer, False),
            "version": 2,
        }


def _close(pointer: int, device: torch.device) -> None:
    with _driver_on(device) as driver:
        _checked(driver.cuIpcCloseMemHandle, pointer)


@contextmanager
def _driver_on(device: torch.device) -> Iterator[Any]:
    """The driver API, with torch's context current on this thread."""
    from cuda.bindings import driver  # installed only on Linux

    _checked(driver.cuCtxPushCurrent, _primary_context(driver, device.index))
    try:
        yield driver
    finally:
        _checked(driver.cuCtxPopCurrent)


@cache
def _primary_context(driver: Any, index: int) -> Any:
    return _checked(driver.cuDevicePrimaryCtxRetain, *_checked(driver.cuDeviceGet, index))[0]


def _checked(function: Any, *arguments: Any) -> list[Any]:
    status, *results = function(*arguments)
    if status.value:
        raise DriverError(f"{function.__name__} gave {status.name}")
    return results
