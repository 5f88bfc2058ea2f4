"""Rounds a weight to the nearest 4-bit numbers, with no calibration data."""

import torch
from torch import Tensor

from ..kernels.fp8_ref import LARGEST, LEAST_SCALE, saturate
from ..kernels.w4a16_ref import E2M1, SYMMETRIC_ZERO, Coding
from .layouts import Quantized


def round_to_nearest(weight: Tensor, coding: Coding) -> Quantized:
    """weight: [outputs, inputs], in whole groups. Integers get scales of its dtype."""
    groups = weight.float().unflatten(1, (-1, coding.group))
    if coding.kind == "int4":
        return _to_integers(groups, weight.dtype, coding.zeros)
    wanted, row_scales = groups.abs().amax(2) / E2M1[-1], None
    if coding.kind == "mxfp4":
        exponents = wanted.log2().ceil_().clamp_(-126, 127)
        scales, factors = (exponents + 127).to(torch.uint8), exponents.exp2()
    else:
        row_scales = (wanted.amax(1, keepdim=True) / LARGEST).clamp_(min=LEAST_SCALE)
        rounded = saturate(wanted / row_scales)
        scales, factors = rounded.view(torch.uint8), rounded.float() * row_scales
    values = torch.tensor(E2M1, device=weight.device)
    magnitudes = torch.bucketize(
        _divided(groups.abs(), factors), (values[1:] + values[:-1]) / 2, out_int32=True
    )
    return Quantized((magnitudes + 8 * (groups < 0)).to(torch.uint8).flatten(1), scales, None, row_scales)


def _to_integers(groups: Tensor, dtype: torch.dtype, has_zeros: bool) -> Quantized:
    lowest, highest = groups.amin(2).clamp_(max=0), groups.amax(2).clamp_(min=0)
    scales = ((highest - lowest if has_zeros else 2 * torch.maximum(highest, -lowest)) / 15).to(dtype)
    zeros = _divided(-lowest[..., None], scales).round_().clamp_(max=15) if has_zeros else None
    codes = _divided(groups, scales).round_().add_(SYMMETRIC_ZERO if zeros is None else zeros).clamp_(0, 15)
    return Quantized(codes.to(torch.uint8).flatten(1), scales, None if zeros is None else zeros[..., 0])


def _divided(groups: Tensor, scales: Tensor) -> Tensor:
    """A group of zeros has a scale of zero."""
    return groups / torch.where(scales > 0, scales, 1)[..., None]
