"""Compiles our CUDA C++ kernels for Hopper with NVRTC, which comes with torch, and launches them."""

import ctypes
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver, nvrtc

TYPES = {torch.bfloat16: "bf16", torch.float16: "f16"}  # by their names in PTX
SHARED_BYTES = 227 << 10  # all that a block may have
_FOLDER = Path(__file__).parent
_COMPILERS = ThreadPoolExecutor(thread_name_prefix="nvrtc")


class KernelSpec(NamedTuple):
    """How to build and run the function NAME of NAME.cu. It takes one struct, and may start early (see launch.py)."""

    name: str
    macros: Mapping[str, object]
    threads: int  # of a block
    shared_bytes: int


def arguments_type(pointers: int, integers: int) -> type[ctypes.Structure]:
    """A kernel's `Arguments`: pointers, then integers, then one float."""
    types = [ctypes.c_void_p] * pointers + [ctypes.c_int] * integers + [ctypes.c_float]
    fields = [(f"_{at}", each) for at, each in enumerate(types)]
    return type("Arguments", (ctypes.Structure,), {"_fields_": fields})


def addresses(*tensors: torch.Tensor | None) -> list[int]:
    return [0 if each is None else each.data_ptr() for each in tensors]


def aligned(*tensors: torch.Tensor) -> bool:
    """Whether a kernel may read them 16 bytes at a time."""
    return not any(size % 16 for each in tensors for size in (each.data_ptr(), *each.stride()[:2]))


def tensor_map(matrix: torch.Tensor, rows: int) -> bytes:
    """Describes a matrix to the copy engine, as 16-bit values, in boxes that are panels of this many rows."""
    (height, width), size = matrix.shape, matrix.itemsize
    return _tensor_map(matrix.data_ptr(), height, width * size // 2, matrix.stride(0) * size // 2, rows)


@lru_cache(4096)
def _tensor_map(pointer: int, height: int, width: int, stride: int, rows: int) -> bytes:
    long, short = driver.cuuint64_t, driver.cuuint32_t
    made = driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, pointer,
        [long(width), long(height)], [long(2 * stride)], [short(64), short(rows)], [short(1), short(1)],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )  # fmt: skip
    return ctypes.string_at(checked(made).getPtr(), 128)


def compile_kernel(spec: KernelSpec) -> tuple[bytes, str]:
    """The machine code, and the compiler's report. This needs no GPU."""
    source = _FOLDER / f"{spec.name}.cu"
    program = checked(nvrtc.nvrtcCreateProgram(source.read_bytes(), source.name.encode(), 0, [], []))
    options = ["-arch=sm_90a", "-std=c++17", "--ptxas-options=-v", f"-I{_FOLDER}"]
    options += [f"-D{macro}={value}" for macro, value in spec.macros.items()]
    try:
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), [each.encode() for each in options])
        report = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
        checked(nvrtc.nvrtcGetProgramLog(program, report))
        if failed:
            raise RuntimeError(f"{source.name} did not compile: {report[:-1].decode()}")
        code = bytearray(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, code))
        return bytes(code), report[:-1].decode()
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class CudaKernel:
    """A kernel for the current GPU. It compiles in the background, and its first launch waits for that."""

    def __init__(self, spec: KernelSpec) -> None:
        self._spec, self._compiled = spec, _COMPILERS.submit(compile_kernel, spec)

    def launch(
        self, blocks: int, arguments: Any, *, threads: int = 0, shared_bytes: int = 0, cluster: int = 1
    ) -> None:
        """On torch's current stream. `arguments` is a ctypes object. The blocks of a cluster run together."""
        config = _config(threads or self._spec.threads, shared_bytes or self._spec.shared_bytes, cluster)
        config.gridDimX, config.hStream = blocks, driver.CUstream(torch.cuda.current_stream().cuda_stream)
        pointers = (ctypes.c_void_p * 1)(ctypes.addressof(arguments))
        checked(driver.cuLaunchKernelEx(config, self._function, ctypes.addressof(pointers), 0))

    @cached_property
    def _function(self) -> Any:
        module = checked(driver.cuModuleLoadData(self._compiled.result()[0]))
        function = checked(driver.cuModuleGetFunction(module, self._spec.name.encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver.cuFuncSetAttribute(function, limit, self._spec.shared_bytes))
        return function


@cache
def _config(threads: int, shared_bytes: int, cluster: int) -> Any:
    early, together, config = driver.CUlaunchAttribute(), driver.CUlaunchAttribute(), driver.CUlaunchConfig()
    early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = 1
    together.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    size = together.value.clusterDim
    size.x, size.y, size.z = cluster, 1, 1
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    config.blockDimX, config.sharedMemBytes = threads, shared_bytes
    config.attrs, config.numAttrs = [early, together], 1 + (cluster > 1)
    return config


def checked(returned: tuple[Any, ...]) -> Any:
    error, *results = returned
    if error:
        raise RuntimeError(f"a CUDA call failed with {error.name}")
    return results[0] if results else None
