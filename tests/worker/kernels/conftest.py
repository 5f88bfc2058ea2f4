import warnings
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
import torch

from kvbaton.worker.kernels.operands import Matrix


class Target(NamedTuple):
    """Where a kernel runs. References always run on the CPU, in float32."""

    device: str
    dtype: torch.dtype
    tolerance: float

    def random(self, *shape, scale=1.0):
        """Float32 values on the CPU that the target's type holds exactly."""
        return (torch.randn(shape) * scale).to(self.dtype).float()

    def put(self, value):
        """A copy of a tensor, or of a named tuple with tensors, for the kernel."""
        if isinstance(value, torch.Tensor):
            is_float = value.is_floating_point() and value.itemsize > 1
            return value.to(self.device, self.dtype if is_float else None, copy=True)
        if isinstance(value, Matrix):
            scales = None if value.scales is None else value.scales.to(self.device)
            return Matrix(self.put(value.weight), self.put(value.bias), scales)
        return type(value)(*map(self.put, value)) if isinstance(value, tuple) else value

    def check(self, got, expected):
        assert got.shape == expected.shape
        errors = (got.float().cpu() - expected).norm(dim=-1) / expected.norm(dim=-1)
        assert errors.max() < self.tolerance


GPU = Target("cuda", torch.bfloat16, 1e-2)


@pytest.fixture(
    params=[
        pytest.param(Target("cpu", torch.float32, 1e-5), id="interpreter"),
        pytest.param(GPU, id="gpu", marks=pytest.mark.gpu),
    ]
)
def target(request, monkeypatch):
    torch.manual_seed(0)
    if request.param.device == "cpu":
        _interpret(monkeypatch)
        warnings.filterwarnings("ignore", module="triton.runtime.interpreter")  # its use of numpy
    return request.param


def _convert(data, source, target, _):
    """The interpreter's own conversion rounds to FP8 wrongly, and knows no NaN there."""
    types = {
        "fp8e4nv": torch.float8_e4m3fn,
        "fp16": torch.float16,
        "bf16": torch.bfloat16,
        "fp32": torch.float32,
    }
    flat = torch.from_numpy(np.frombuffer(data.tobytes(), np.uint8).copy()).view(types[source.name])
    bits = flat.float().to(types[target.name]).view(torch.uint8).numpy()
    return bits.view(f"uint{target.primitive_bitwidth}").reshape(data.shape)


def _interpret(monkeypatch):
    """TRITON_INTERPRET would have to be set before Triton's first import, and would hold for all tests."""
    jit = pytest.importorskip("triton.runtime.jit")
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    monkeypatch.setattr("triton.runtime.interpreter._convert_float", _convert)
    # The interpreter would work out each integer operation's overflow, and assert on it only in debug mode.
    monkeypatch.setattr(
        interpreter_builder, "options", replace(interpreter_builder.options, sanitize_overflow=False)
    )
    functions, patched = {}, set()

    def interpreted(kernel):
        if kernel.fn not in functions:
            functions[kernel.fn] = InterpretedFunction(kernel.fn)
        return functions[kernel.fn]

    def launch(kernel, *arguments, **options):
        patched.clear()
        return interpreted(kernel).run(*arguments, **options)

    def call(helper, *arguments, **options):
        """The interpreter patches `triton.language` at every call. Once for each module of a launch is enough."""
        if helper.fn.__module__ in patched:
            return interpreted(helper).rewrite()(*arguments, **options)
        patched.add(helper.fn.__module__)
        return interpreted(helper)(*arguments, **options)

    monkeypatch.setattr(jit.JITFunction, "run", launch)
    monkeypatch.setattr(jit.JITFunction, "__call__", call)
