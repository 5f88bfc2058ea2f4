import warnings
from typing import NamedTuple

import pytest
import torch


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
            return value.to(self.device, self.dtype if value.is_floating_point() else None, copy=True)
        return type(value)(*map(self.put, value)) if isinstance(value, tuple) else value

    def check(self, got, expected):
        assert got.shape == expected.shape
        errors = (got.float().cpu() - expected).norm(dim=-1) / expected.norm(dim=-1)
        assert errors.max() < self.tolerance


@pytest.fixture(
    params=[
        pytest.param(Target("cpu", torch.float32, 1e-5), id="interpreter"),
        pytest.param(Target("cuda", torch.bfloat16, 1e-2), id="gpu", marks=pytest.mark.gpu),
    ]
)
def target(request, monkeypatch):
    torch.manual_seed(0)
    if request.param.device == "cpu":
        _interpret(monkeypatch)
        warnings.filterwarnings("ignore", module="triton.runtime.interpreter")  # its use of numpy
    return request.param


def _interpret(monkeypatch):
    """TRITON_INTERPRET would have to be set before Triton's first import, and would hold for all tests."""
    jit = pytest.importorskip("triton.runtime.jit")
    from triton.runtime.interpreter import InterpretedFunction

    functions = {}

    def interpreted(kernel):
        if kernel.fn not in functions:
            functions[kernel.fn] = InterpretedFunction(kernel.fn)
        return functions[kernel.fn]

    monkeypatch.setattr(jit.JITFunction, "run", lambda self, *a, **k: interpreted(self).run(*a, **k))
    monkeypatch.setattr(jit.JITFunction, "__call__", lambda self, *a, **k: interpreted(self)(*a, **k))
