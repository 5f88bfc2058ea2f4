"""Turns the weights that a checkpoint stores transposed into [outputs, inputs]."""

from collections.abc import Callable
from typing import Any

from kvbaton.checkpoint.hf_config import text_part

_PROJECTIONS = (".experts.gate_up_proj", ".experts.down_proj")


def is_transposed(config: dict[str, Any], name: str, shape_of: Callable[[str], tuple[int, ...]]) -> bool:
    """Whether a stored tensor has its last two dimensions swapped. Scales go with their weight.

    Qwen3-VL-MoE was published with fused experts of [experts, inputs, outputs], and is saved both ways since. As in
    `transformers`, only the shape tells them apart, so a square one counts as not transposed.
    gpt-oss always has them so, unless they are packed to MXFP4.
    """
    if config.get("model_type") == "gpt_oss":
        return name.endswith(_PROJECTIONS)
    if config.get("model_type") != "qwen3_vl_moe":
        return False
    for projection in _PROJECTIONS:
        block, found, _ = name.partition(projection)
        if found and len(shape_of(name)) == 3:
            _, *stored = shape_of(block + projection)
            hidden_is_last = stored[1] == text_part(config)["hidden_size"]
            return stored[0] != stored[1] and hidden_is_last == projection.endswith("down_proj")
    return False
