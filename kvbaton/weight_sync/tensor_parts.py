"""Tensors as the admin API's messages. Imports torch, so only trainers and workers use it."""

import torch
from torch import Tensor

from kvbaton.v1.admin_pb2 import TensorInfo

DTYPES = {
    name: getattr(torch, name)
    for name in ("float32", "bfloat16", "float16", "float8_e4m3fn", "uint8", "int32")
}
PART_BYTES = 3 << 20  # under gRPC's default limit on a message


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe(name: str, tensor: Tensor) -> TensorInfo:
    return TensorInfo(name=name, dtype=dtype_name(tensor.dtype), shape=tensor.shape)


def part_starts(tensor: Tensor) -> range:
    return range(0, max(tensor.nbytes, 1), PART_BYTES)


def part_bytes(tensor: Tensor, start: int) -> bytes:
    """`tensor` must be contiguous."""
    # A copy on a CPU too: numpy would fix the size of the tensor's storage for good.
    return (
        tensor.view(-1).view(torch.uint8)[start : start + PART_BYTES].to("cpu", copy=True).numpy().tobytes()
    )
