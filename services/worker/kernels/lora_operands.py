"""What the LoRA kernels take. LoRA slots count from 1, and slot 0 means no adapter."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

RANK_BLOCK = 16  # ranks are padded with zeros to a multiple of this, the least that `tl.dot` takes
MAX_MODULES = 4  # that one linear layer may stack


class LoraWeights(NamedTuple):
    """Every slot's matrices for one linear layer, which may stack several modules. Slot s has index s - 1.

    For routed experts, `a` is [slots, experts, rank, inputs], `b` is [slots, experts, rank, outputs], and all
    experts count as one module.
    """

    a: Tensor  # [slots, modules, rank, inputs]
    b: Tensor  # [slots, rank, outputs], times the adapter's scale
    ranks: Tensor  # [slots, MAX_MODULES], int32; 0 where a module is not adapted
    widths: tuple[int, ...]  # the outputs of each module


class LoraTiling(NamedTuple):
    """A config of the shrink and expand kernels. All but `stages` are powers of two."""

    tokens: int
    splits: int  # of the inputs, in the shrink kernel
    inputs: int  # at a time
    stages: int
    outputs: int  # of a program of the expand kernel
    warps: int


LORA_TILINGS = {"few": LoraTiling(32, 4, 256, 3, 256, 8), "many": LoraTiling(64, 2, 128, 3, 128, 4)}
FEW_LORA_TOKENS = 1024


@dataclass(frozen=True, eq=False)
class LoraBatch:
    """A step's tokens, sorted into tiles of one LoRA slot each. All are int32, and tiles are padded with -1."""

    slots: Tensor  # [tiles]
    order: Tensor  # [tiles, tiling.tokens], indices of tokens
    token_slots: Tensor  # [tokens]
    tiling: LoraTiling
