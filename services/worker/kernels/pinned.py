"""Pins host memory that torch has not allocated, and copies columns of it. Torch would gather them on the CPU."""

import torch
from cuda.bindings import driver


def pin(address: int, size: int, stream: torch.cuda.Stream) -> bool:
    """For the device of `stream`. Unlike the runtime's, the driver's failure is not left for a later call to find."""
    with torch.cuda.stream(stream):
        stream.synchronize()  # makes the device's context current on this thread
        return not driver.cuMemHostRegister(address, size, 0)[0]


def unpin(addresses: list[int], stream: torch.cuda.Stream, memory: object) -> None:
    """`memory` is kept mapped until now."""
    with torch.cuda.stream(stream):
        stream.synchronize()
        for address in addresses:
            driver.cuMemHostUnregister(address)


def copy_columns(
    source: int,
    target: int,
    pitch: int,
    runs: list[tuple[int, int, int]],
    columns: range,
    stream: torch.cuda.Stream,
) -> None:
    """To the device, between matrices with rows of `pitch` bytes. A run is a first row of each, and a count."""
    copy, on_stream = driver.CUDA_MEMCPY2D(), driver.CUstream(stream.cuda_stream)
    copy.srcMemoryType = driver.CUmemorytype.CU_MEMORYTYPE_HOST
    copy.dstMemoryType = driver.CUmemorytype.CU_MEMORYTYPE_DEVICE
    copy.srcPitch, copy.dstPitch, copy.WidthInBytes = pitch, pitch, len(columns)
    for source_row, target_row, count in runs:
        copy.srcHost = source + source_row * pitch + columns.start
        copy.dstDevice = target + target_row * pitch + columns.start
        copy.Height = count
        (error,) = driver.cuMemcpy2DAsync(copy, on_stream)
        if error:
            raise RuntimeError(f"a copy from host memory failed with {error.name}")
