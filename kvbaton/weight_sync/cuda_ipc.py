"""Plain CUDA IPC handles, through the driver. Torch's own way to share a tensor would unpickle."""

import ctypes
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache
from typing import Any

import torch
from torch import Tensor

_LAZY_PEER_ACCESS = 1


class DriverError(RuntimeError):
    pass


class _Handle(ctypes.Structure):
    _fields_ = [("reserved", ctypes.c_ubyte * 64)]


def share_allocation(tensor: Tensor) -> tuple[bytes, int]:
    """The handle of the allocation that a tensor lies in, and the tensor's offset there."""
    handle = _Handle()
    with _context(tensor.device):
        base, _ = _extent(tensor.data_ptr())
        _call("cuIpcGetMemHandle", byref(handle), c_uint64(base))
    return bytes(handle), tensor.data_ptr() - base


def open_allocation(handle: bytes, device: torch.device) -> Tensor:
    """Another process's allocation, as uint8. The handle is closed with the last view of it."""
    if len(handle) != ctypes.sizeof(_Handle):
        raise DriverError(f"it has {len(handle)} bytes, not {ctypes.sizeof(_Handle)}")
    return torch.as_tensor(_Mapping(handle, device), device=device)


class _Mapping:
    def __init__(self, handle: bytes, device: torch.device) -> None:
        pointer = c_uint64()
        with _context(device):
            _call(
                "cuIpcOpenMemHandle_v2",
                byref(pointer),
                _Handle.from_buffer_copy(handle),
                c_uint(_LAZY_PEER_ACCESS),
            )
            weakref.finalize(self, _close, pointer.value, device).atexit = False
            base, size = _extent(pointer.value)
        self.__cuda_array_interface__ = {
            "shape": (base + size - pointer.value,),
            "typestr": "|u1",
            "data": (pointer.value, False),
            "version": 2,
        }


def _close(pointer: int, device: torch.device) -> None:
    with _context(device):
        _call("cuIpcCloseMemHandle", c_uint64(pointer))


def _extent(pointer: int) -> tuple[int, int]:
    base, size = c_uint64(), c_size_t()
    _call("cuMemGetAddressRange_v2", byref(base), byref(size), c_uint64(pointer))
    return base.value, size.value


@contextmanager
def _context(device: torch.device) -> Iterator[None]:
    """Make torch's context current, which it need not be on this thread."""
    _call("cuCtxPushCurrent_v2", _primary_context(device.index))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", byref(c_void_p()))


@cache
def _primary_context(index: int) -> c_void_p:
    card, context = c_int(), c_void_p()
    _call("cuDeviceGet", byref(card), c_int(index))
    _call("cuDevicePrimaryCtxRetain", byref(context), card)
    return context


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(function: str, *arguments: Any) -> None:
    if code := getattr(_driver(), function)(*arguments):
        name = c_char_p()
        _driver().cuGetErrorName(code, byref(name))
        raise DriverError(f"{function} gave {name.value.decode() if name.value else code}")
