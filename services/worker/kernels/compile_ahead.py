"""Compiles many kernels at once. A step compiles each one when it first needs it, and so uses one core."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
import triton

from .hopper.nvrtc import CudaKernel


@contextmanager
def compile_only(device: torch.device) -> Iterator[None]:
    """Inside, our kernels do not run, so their outputs are garbage. On exit, Triton's are ready to run."""
    asked: dict[int, Any] = {}
    run = triton.JITFunction.run

    def ask(function: triton.JITFunction, *arguments: object, **options: object) -> None:
        kernel = run(function, *arguments, **options | {"warmup": True})
        asked[id(kernel)] = kernel

    with ThreadPoolExecutor(initializer=torch.cuda.set_device, initargs=(device,)) as threads:
        with (
            triton.AsyncCompileMode(threads),
            patch.object(triton.JITFunction, "run", ask),
            # A CudaKernel starts to compile when it is made.
            patch.object(CudaKernel, "launch", lambda *_, **__: None),
        ):
            yield
        compiled = [
            each.result() if isinstance(each, triton.FutureKernel) else each for each in asked.values()
        ]
        # The C compiler builds each launcher into Triton's cache. They are all modules of one name, so threads that
        # load them at once can get each other's.
        launcher = triton.runtime.driver.active.launcher_cls
        list(threads.map(lambda kernel: launcher(kernel.src, kernel.metadata), compiled))
    for kernel in compiled:
        _ = kernel.run  # which loads it
