"""Chooses, once, between the Triton kernels and their torch references."""

from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import NamedTuple

from torch import Tensor

from . import attention_ref, checksum_ref, linear_ref, lora_ref, rope_ref, sampling_ref


class Kernels(NamedTuple):
    """The references document each operation."""

    rms_norm: Callable[..., Tensor] = linear_ref.rms_norm
    add_norm: Callable[..., None] = linear_ref.add_norm
    product: Callable[..., Tensor] = linear_ref.product
    norm_linear: Callable[..., Tensor] = linear_ref.norm_linear
    norm_gated_linear: Callable[..., Tensor] = linear_ref.norm_gated_linear
    add_linear: Callable[..., None] = linear_ref.add_linear
    adapt: Callable[..., None] = lora_ref.adapt
    adapt_and_gate: Callable[..., Tensor] = lora_ref.adapt_and_gate
    rotate_and_store: Callable[..., Tensor] = rope_ref.rotate_and_store
    attend: Callable[..., Tensor] = attention_ref.attend
    penalise: Callable[..., Tensor] = sampling_ref.penalise
    mask: Callable[..., Tensor] = sampling_ref.mask
    thresholds: Callable[..., Tensor] = sampling_ref.thresholds
    pick: Callable[..., Tensor] = sampling_ref.pick
    checksums: Callable[..., Tensor] = checksum_ref.checksums


def uses_triton(device_type: str) -> bool:
    return device_type == "cuda"


def pair_for(name: str, device_type: str) -> ModuleType:
    """The module NAME or NAME_ref, for kernels that not every model needs."""
    return import_module(f".{name}" if uses_triton(device_type) else f".{name}_ref", __package__)


def kernels_for(device_type: str) -> Kernels:
    if not uses_triton(device_type):
        return Kernels()
    # Imported here, because a CPU build of torch comes without Triton.
    from . import attention, checksum, elementwise, linear, lora, rope, sampling, thresholds

    return Kernels(
        rms_norm=elementwise.rms_norm,
        add_norm=elementwise.add_norm,
        product=linear.product,
        norm_linear=linear.norm_linear,
        norm_gated_linear=linear.norm_gated_linear,
        add_linear=linear.add_linear,
        adapt=lora.adapt,
        adapt_and_gate=lora.adapt_and_gate,
        rotate_and_store=rope.rotate_and_store,
        attend=attention.attend,
        penalise=sampling.penalise,
        mask=sampling.mask,
        thresholds=thresholds.thresholds,
        pick=sampling.pick,
        checksums=checksum.checksums,
    )
