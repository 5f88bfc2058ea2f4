"""Float32 matmuls on an x86 CPU that read half the bytes.

A checkpoint of 16-bit weights fits in float16 once each matrix is scaled by a power of two. FBGEMM converts such
weights as it reads them and computes in float32, so the result is float32's, up to the order of the sums, and to
2**-39 of the largest weight in the very smallest ones.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

AVAILABLE = torch.backends.quantized.engine in ("x86", "fbgemm")
_ATTRIBUTE = "_packed"
_TOP_EXPONENT = 15  # of float16
_BEYOND_FLOAT16 = (1 << 13) - 1  # bits of a float32's mantissa


class Packed(NamedTuple):
    """A matrix's float16 copy in FBGEMM's layout, and the factor that restores its values."""

    weights: Any
    scale: float
    factor: Tensor  # `scale` as a tensor, so that each matmul need not make one

    def times(self, x: Tensor) -> Tensor:
        """The matmul, yet to be scaled."""
        return torch.ops.quantized.linear_dynamic_fp16(x, self.weights)


def packed(weight: Tensor) -> Packed | None:
    return getattr(weight, _ATTRIBUTE, None)


def pack(weight: Tensor) -> None:
    """Give a float32 matrix a packed copy, if its values allow. Call this again after it has changed."""
    unpack(weight)
    largest = float(torch.stack(weight.aminmax()).abs().max()) if weight.numel() else 0.0
    if not 1e-20 < largest < 1e20:
        return
    scale = 2.0 ** (math.frexp(largest)[1] - _TOP_EXPONENT)
    if not any((part.view(torch.int32) & _BEYOND_FLOAT16).max() for part in weight.split(128)):
        weights = torch.ops.quantized.linear_prepack_fp16(weight / scale, None)
        setattr(weight, _ATTRIBUTE, Packed(weights, scale, torch.tensor(scale)))


def unpack(weight: Tensor) -> None:
    setattr(weight, _ATTRIBUTE, None)
