"""MLA's `kv_b_proj`, which makes each head's keys and values from a latent."""

from typing import NamedTuple

import torch
from torch import Tensor

from . import lora_absorbed
from .lora_operands import LoraBatch, LoraWeights


class UpProjection(NamedTuple):
    """In the absorbed form it multiplies the queries and the outputs, and never the cached latents."""

    weight: Tensor  # [heads, key dim + value dim, rank]
    key_dim: int  # without the rotary dims
    lora: tuple[LoraWeights, LoraBatch] | None = None  # if this step has adapters on it

    def absorb(self, queries: Tensor) -> Tensor:
        """[tokens, heads, key dim] to [tokens, heads, rank], strided."""
        absorbed = queries.transpose(0, 1).bmm(self.weight[:, : self.key_dim]).transpose(0, 1)
        if self.lora:
            lora_absorbed.add_to_queries(absorbed, queries, *self.lora)
        return absorbed

    def values(self, latents: Tensor) -> Tensor:
        """[tokens, heads, rank] to [tokens, heads, value dim], contiguous."""
        matrices = self.weight[:, self.key_dim :].mT
        values = latents.new_empty(*latents.shape[:2], matrices.shape[2])
        torch.bmm(latents.transpose(0, 1), matrices, out=values.transpose(0, 1))
        if self.lora:
            lora_absorbed.add_to_values(values, latents, *self.lora)
        return values
