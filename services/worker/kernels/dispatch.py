"""Chooses, once, between the Triton kernels and their torch references."""

from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import NamedTuple

from torch import Tensor

from . import checksum_ref, linear_ref, rope_ref, sampling_ref


class Kernels(NamedTuple):
    """The small kernels that most models need. The references document each operation."""

    rms_norm: Callable[..., Tensor] = linear_ref.rms_norm
    add_norm: Callable[..., None] = linear_ref.add_norm
    gate: Callable[..., Tensor] = linear_ref.gate
    rotate_and_store: Callable[..., Tensor] = rope_ref.rotate_and_store
    penalise: Callable[..., Tensor] = sampling_ref.penalise
    mask: Callable[..., Tensor] = sampling_ref.mask
    thresholds: Callable[..., Tensor] = sampling_ref.thresholds
    pick: Callable[..., Tensor] = sampling_ref.pick
    checksums: Callable[..., Tensor] = checksum_ref.checksums


def uses_triton(device_type: str) -> bool:
    return device_type == "cuda"


def pair_for(name: str, device_type: str) -> ModuleType:
    """The module kernels/NAME.py on a GPU, and its torch reference kernels/NAME_ref.py elsewhere."""
    return import_module(f".{name}" if uses_triton(device_type) else f".{name}_ref", __package__)


def kernels_for(device_type: str) -> Kernels:
    if not uses_triton(device_type):
        return Kernels()
    # Imported here, because a CPU build of torch comes without Triton.
    from . import checksum, elementwise, rope, sampling, thresholds

    return Kernels(
        rms_norm=elementwise.rms_norm,
        add_norm=elementwise.add_norm,
        gate=elementwise.gate,
        rotate_and_store=rope.rotate_and_store,
        penalise=sampling.penalise,
        mask=sampling.mask,
        thresholds=thresholds.thresholds,
        pick=sampling.pick,
        checksums=checksum.checksums,
    )
