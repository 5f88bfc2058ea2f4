"""Compiles our CUDA C++ kernels for Hopper with NVRTC, which comes with torch, and launches them."""

import ctypes
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver, nvrtc

TYPES = {torch.bfloat16: "bf16", torch.float16: "f16"}  # by their names in PTX
_FOLDER = Path(__file__).parent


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


def aligned(*tensors: torch.Tensor) -> bool:
    """Whether a kernel may read them 16 bytes at a time."""
    return not any(size % 16 for each in tensors for size in (each.data_ptr(), *each.stride()[:2]))


def compile_kernel(spec: KernelSpec) -> tuple[bytes, str]:
    """The machine code, and the compiler's report. This needs no GPU."""
    source = _FOLDER / f"{spec.name}.cu"
    program = _checked(nvrtc.nvrtcCreateProgram(source.read_bytes(), source.name.encode(), 0, [], []))
    options = ["-arch=sm_90a", "-std=c++17", "--ptxas-options=-v", f"-I{_FOLDER}"]
    options += [f"-D{macro}={value}" for macro, value in spec.macros.items()]
    try:
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), [each.encode() for each in options])
        report = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
        _checked(nvrtc.nvrtcGetProgramLog(program, report))
        if failed:
            raise RuntimeError(f"{source.name} did not compile: {report[:-1].decode()}")
        code = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, code))
        return bytes(code), report[:-1].decode()
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class CudaKernel:
    """A kernel, loaded on the current GPU."""

    def __init__(self, spec: KernelSpec) -> None:
        module = _checked(driver.cuModuleLoadData(compile_kernel(spec)[0]))
        self._function = _checked(driver.cuModuleGetFunction(module, spec.name.encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(driver.cuFuncSetAttribute(self._function, limit, spec.shared_bytes))
        early = driver.CUlaunchAttribute()
        early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        config = self._config = driver.CUlaunchConfig()
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.blockDimX, config.sharedMemBytes = spec.threads, spec.shared_bytes
        config.attrs, config.numAttrs = [early], 1

    def launch(self, blocks: int, arguments: ctypes.Structure) -> None:
        """On torch's current stream."""
        config, pointers = self._config, (ctypes.c_void_p * 1)(ctypes.addressof(arguments))
        config.gridDimX, config.hStream = blocks, driver.CUstream(torch.cuda.current_stream().cuda_stream)
        _checked(driver.cuLaunchKernelEx(config, self._function, ctypes.addressof(pointers), 0))


def _checked(returned: tuple[Any, ...]) -> Any:
    error, *results = returned
    if error:
        raise RuntimeError(f"a CUDA call failed with {error.name}")
    return results[0] if results else None
