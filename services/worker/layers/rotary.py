"""The table of rotary positions, for each kind of rope scaling."""

from typing import Any

import torch
from torch import Tensor
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from kvbaton.checkpoint.vision import MRope
from kvbaton.errors import StartupError

# Dynamic scaling changes nothing within the trained length, and no sequence goes beyond it.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "dynamic", "longrope", "proportional")
_NOT_SCALING = ("partial_rotary_factor", "mrope_section", "mrope_interleaved")


def uses_long_factors(rope: dict[str, Any], trained: int, context_length: int) -> bool:
    """LongRoPE's list is chosen once, by the context length: a switch would leave the cached keys stale."""
    if rope["rope_type"] != "longrope" or rope["long_factor"] == rope["short_factor"]:
        return False
    return context_length > rope.get("original_max_position_embeddings", trained)


def rotations(
    rope: dict[str, Any], dim: int, trained: int, context_length: int, device: torch.device
) -> Tensor:
    """[position, 2 (cos, sin), dim / 2], float32. `trained` is the config's max_position_embeddings."""
    frequencies, scale = _frequencies(rope, dim, trained, context_length)
    if device.type == "meta":
        return torch.empty(context_length, 2, dim // 2, device=device)
    angles = torch.arange(context_length, dtype=torch.float32, device=device)[:, None] * frequencies.to(
        device
    )
    return torch.stack([angles.cos(), angles.sin()], dim=1).mul_(scale)


def mrope_axes(mrope: MRope, pairs: int) -> list[int]:
    """For each frequency, whether it follows a token's time (0), row (1) or column (2)."""
    sections = mrope.sections
    valid = len(sections) == 3 and all(type(each) is int and each >= 0 for each in sections)
    if not valid or not (mrope.interleaved or sum(sections) == pairs):
        raise StartupError(
            f"the config's mrope_section must divide {pairs} frequencies in three, and is {list(sections)}"
        )
    if mrope.interleaved:
        return [pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(pairs)]
    return [axis for axis, count in enumerate(sections) for _ in range(count)]


def _frequencies(rope: dict[str, Any], dim: int, trained: int, context_length: int) -> tuple[Tensor, float]:
    if (kind := rope["rope_type"]) not in _ROPE_TYPES:
        raise StartupError(f"rope type {kind!r} is not supported; supported: {', '.join(_ROPE_TYPES)}")
    for field in rope.keys() & {"rope_theta", "factor"}:
        if not isinstance(value := rope[field], int | float | None) or (value is not None and value <= 0):
            raise StartupError(f"the config's rope setting {field} must be a positive number, not {value!r}")
    if dim % 2 or dim < 2:
        raise StartupError(f"the rotary part of a head must have an even size, not {dim}")
    if kind == "default":
        return 1.0 / rope.get("rope_theta", 10000.0) ** (torch.arange(0, dim, 2).float() / dim), 1.0
    if kind == "proportional":  # all dims make pairs, and only those of the highest frequencies turn
        frequencies, _ = _frequencies(rope | {"rope_type": "default"}, dim, trained, context_length)
        frequencies[int(rope.get("partial_rotary_factor", 1) * dim // 2) :] = 0
        return frequencies / (rope.get("factor") or 1), 1.0
    for field in ("short_factor", "long_factor") if kind == "longrope" else ():
        if not isinstance(rope.get(field), list) or len(rope[field]) != dim // 2:
            raise StartupError(f"the config's rope setting {field} must be a list of {dim // 2} numbers")
    one_head = LlamaConfig(
        hidden_size=dim,
        num_attention_heads=1,
        max_position_embeddings=trained,
        rope_parameters={name: value for name, value in rope.items() if name not in _NOT_SCALING},
    )
    length = context_length if uses_long_factors(rope, trained, context_length) else None
    frequencies, scale = ROPE_INIT_FUNCTIONS[kind](one_head, seq_len=length)
    return frequencies, float(scale)
