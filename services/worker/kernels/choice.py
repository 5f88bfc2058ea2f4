"""Chooses, once, between the Triton kernels and their torch references."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from . import attention_ref, checksum_ref, linear_ref, lora_ref, rope_ref, sampling_ref


class Kernels(NamedTuple):
    """The references document each operation."""

    rms_norm: Callable[..., Tensor] = linear_ref.rms_norm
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


def kernels_for(device_type: str) -> Kernels:
    if device_type != "cuda":
        return Kernels()
    # Imported here, because a CPU build of torch comes without Triton.
    from . import attention, checksum, elementwise, linear, lora, rope, sampling, thresholds

    return Kernels(
        rms_norm=elementwise.rms_norm,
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
