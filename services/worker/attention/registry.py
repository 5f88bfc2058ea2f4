"""The attention back ends, by their values of `--attention`. `auto` takes the first that runs on the device."""

import torch

from .base import AttentionBackend
from .tiled import TorchBackend, TritonBackend

ATTENTION_BACKENDS: dict[str, type[AttentionBackend]] = {"triton": TritonBackend, "torch": TorchBackend}


def backends_for(device: torch.device) -> tuple[str, ...]:
    return tuple(name for name, backend in ATTENTION_BACKENDS.items() if device.type in backend.device_types)


def attention_backend(name: str, device: torch.device) -> AttentionBackend:
    """A name that is not one of these, such as `auto` or `transformers`, gets the device's default."""
    possible = backends_for(device)
    return ATTENTION_BACKENDS[name if name in possible else possible[0]]()
