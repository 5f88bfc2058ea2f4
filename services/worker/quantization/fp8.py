"""FP8 weights as checkpoints store them, and as a store holds them: NAME has the values, and NAME_scale the scales.

A held scale is of one row, so rows can be stacked and divided between ranks like any others.
"""

from collections.abc import Callable, Container

import torch
from torch import Tensor

from kvbaton.checkpoint.quant_config import Fp8
from kvbaton.errors import StartupError

from ..kernels.fp8_ref import FP8, quantise

SCALE = "_scale"
_STORED_SCALES = SCALE, "_scale_inv"  # despite its name, the second multiplies too
_AT_ONCE = 1 << 22


def is_scale(name: str) -> bool:
    """Also of inputs, keys and values, which are not used."""
    return name.endswith(_STORED_SCALES)


def scale_shape(shape: tuple[int, ...], group: int) -> tuple[int, ...]:
    return *shape[:-1], -(-shape[-1] // group) if group else 1


def quantise_weight(weight: Tensor, group: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Values and scales on `device`. A few rows at a time, because the work takes 13 bytes for each value."""
    rows = weight.flatten(0, -2)
    values = torch.empty(rows.shape, dtype=FP8, device=device)
    scales = torch.empty(scale_shape(tuple(rows.shape), group), device=device)
    for at in range(0, len(rows), step := max(1, _AT_ONCE // rows.shape[1])):
        values[at : at + step], scales[at : at + step] = quantise(rows[at : at + step], group)
    return values.view(weight.shape), scales.view(*weight.shape[:-1], -1)


def stored_scales(
    name: str, values: Tensor, fp8: Fp8 | None, names: Container[str], read: Callable[[str], Tensor]
) -> Tensor | None:
    """The scales of a checkpoint's weight, as they are held; None for a weight that is not FP8."""
    if not values.is_floating_point() or values.itemsize > 1:
        return None
    if not fp8 or values.dtype != FP8 or values.ndim < 2:
        reason = (
            "only matrices of float8_e4m3fn are supported" if fp8 else "the config has no quantization_config"
        )
        raise StartupError(f"weight {name} is {values.dtype}, and {reason}")
    if not (found := [name + each for each in _STORED_SCALES if name + each in names]):
        raise StartupError(f"weight {name} is FP8, and has no {name}{SCALE}")
    scales, held = read(found[0]).float(), scale_shape(tuple(values.shape), fp8.inputs)
    if scales.numel() == 1 and held[-1] == 1:
        return scales.reshape(()).expand(held)
    rows = fp8.outputs or 1
    implied = [*held[:-2], -(-held[-2] // rows), held[-1]]
    if list(scales.shape) not in (implied, implied[:-1] if held[-1] == 1 else implied):
        raise StartupError(
            f"weight {found[0]} has shape {list(scales.shape)}, but the config implies {implied}"
        )
    return scales.view(implied).repeat_interleave(rows, -2)[..., : held[-2], :]
