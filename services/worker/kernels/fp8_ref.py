"""FP8 (e4m3) values and their scales, in torch.

Values are [..., rows, width], and scales are float32 [..., rows, groups]: one for each row, or for each run of a
power of two columns, of which the last may be short.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

FP8, LARGEST = torch.float8_e4m3fn, 448.0
LEAST_SCALE = 1e-20  # for a row of zeros


def group_width(width: int, groups: int) -> int:
    """The inputs that share a scale, or 0 for a whole row."""
    return 0 if groups == 1 else 1 << (-(-width // groups) - 1).bit_length()


def saturate(x: Tensor) -> Tensor:
    return x.clamp(-LARGEST, LARGEST).to(FP8)


def quantize(x: Tensor, group: int = 0) -> tuple[Tensor, Tensor]:
    """The values and the scales. A group of 0 is a whole row."""
    width, group = x.shape[-1], group or x.shape[-1]
    runs = F.pad(x.float(), (0, -width % group)).unflatten(-1, (-1, group))
    scales = (runs.abs().amax(-1) / LARGEST).clamp_(min=LEAST_SCALE)
    return saturate((runs / scales[..., None]).flatten(-2)[..., :width]).contiguous(), scales


def dequantize(values: Tensor, scales: Tensor) -> Tensor:
    """To float32."""
    if group := group_width(values.shape[-1], scales.shape[-1]):
        scales = scales.repeat_interleave(group, -1)[..., : values.shape[-1]]
    return values.float().mul_(scales)


def fake_quantize(x: Tensor) -> Tensor:
    """Quantize each row and dequantize it, as a GPU does to the input of an FP8 matmul of several tokens."""
    return dequantize(*quantize(x)).to(x.dtype)
