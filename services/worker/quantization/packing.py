"""The tensors that hold a 4-bit weight in memory, as kernels/w4a16_ref.py lays them out.

The weight NAME is held as NAME_codes and NAME_code_scales, and in NVFP4 also NAME_row_scales. With act-order, a
group's inputs are scattered. They are held sorted by group, and NAME_order lists the input of each column.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kvbaton.checkpoint.quant_config import QuantConfig

from ..distributed.weight_shard import WeightShard
from ..kernels.w4a16_ref import BLOCK, SYMMETRIC_ZERO, Coding, PackedMatrix, dequantize, pack
from .layouts import Quantized
from .rounding import round_to_nearest

CODES, SCALES, ROW_SCALES, ORDER = HELD = "_codes", "_code_scales", "_row_scales", "_order"
_AT_ONCE = 1 << 23


class Packing(NamedTuple):
    """How a model's weights are held. Each method gives the held tensors by the ends of their names."""

    coding: Coding
    act_order: bool

    @classmethod
    def of(cls, config: QuantConfig) -> "Packing":
        group = math.gcd(config.group_size, BLOCK)  # a larger group repeats its scale
        # The kernels copy a block's scales in 32-bit words, so a lone scale always has a zero beside it.
        has_zeros = config.method == "int4" and (not config.symmetric or group == BLOCK)
        return cls(Coding(config.method, group, has_zeros), config.act_order)

    def dtypes(self) -> dict[str, torch.dtype | None]:
        """None is the model's."""
        scales = None if self.coding.kind == "int4" else torch.uint8
        return {CODES: torch.uint8, SCALES: scales, ROW_SCALES: torch.float32, ORDER: torch.int32}

    def shapes(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        *rows, inputs = shape
        (kind, group, has_zeros), width = self.coding, inputs + -inputs % BLOCK
        shapes = {CODES: (*rows, width // 2), SCALES: (*rows, width // group * (1 + has_zeros))}
        if kind == "nvfp4":
            shapes[ROW_SCALES] = *rows, 1
        if self.act_order:
            shapes[ORDER] = *rows[:-1], 1, inputs
        return shapes

    def shards(self, shard: WeightShard) -> dict[str, WeightShard]:
        """Of a row-parallel layer, a rank holds each block of columns that it has any input of."""
        shards, by_columns = {}, shard.dim == len(shard.whole) - 1
        for end, whole in self.shapes(shard.whole).items():
            if by_columns and end in (CODES, SCALES):
                (run,), each = shard.runs, whole[-1] // math.ceil(shard.whole[-1] / BLOCK)
                own = range(run.start // BLOCK * each, math.ceil(run.stop / BLOCK) * each)
                shards[end] = WeightShard(whole, shard.dim, (own,))
            elif by_columns or whole[shard.dim] != shard.whole[shard.dim]:  # every rank needs all of it
                shards[end] = WeightShard(whole, 0, (range(whole[0]),))
            else:
                shards[end] = shard._replace(whole=whole)
        return shards

    def pack(self, quantized: Quantized, group_size: int) -> dict[str, Tensor]:
        """`group_size` is that of `quantized`, and 0 for a whole row."""
        codes, scales, zeros, row_scales, groups = quantized
        inputs, group = codes.shape[-1], self.coding.group
        columns = torch.arange(inputs, device=codes.device)
        order = columns if groups is None else groups.argsort(stable=True)
        if groups is not None:
            codes = codes[..., order]
        if self.coding.zeros:
            zeros = torch.full_like(scales, SYMMETRIC_ZERO) if zeros is None else zeros.to(scales.dtype)
        numbers = scales[..., None] if zeros is None else torch.stack([scales, zeros], -1)
        repeated = numbers[..., columns[::group] // (group_size or inputs), :]
        held = {
            CODES: pack(F.pad(codes, (0, -inputs % BLOCK))),
            SCALES: F.pad(repeated, (0, 0, 0, -inputs % BLOCK // group)).flatten(-2),
        }
        if row_scales is not None:
            held[ROW_SCALES] = row_scales
        if self.act_order:
            held[ORDER] = order.int().expand(*codes.shape[:-2], 1, -1)
        return held

    def quantize(self, weight: Tensor, device: torch.device) -> dict[str, Tensor]:
        """A few rows at a time, because the work takes about 20 bytes for each value."""
        inputs, group, parts = weight.shape[-1], self.coding.group, []
        for rows in weight.flatten(0, -2).split(max(1, _AT_ONCE // inputs)):
            rounded = round_to_nearest(F.pad(rows, (0, -inputs % group)), self.coding)
            held = self.pack(rounded._replace(codes=rounded.codes[:, :inputs]), group)
            parts.append({end: tensor.to(device) for end, tensor in held.items()})

        def joined(end: str, shape: tuple[int, ...]) -> Tensor:
            if end == ORDER:
                return parts[0][end].expand(shape)
            return torch.cat([part[end] for part in parts]).view(shape)

        return {end: joined(end, shape) for end, shape in self.shapes(tuple(weight.shape)).items()}

    def matrix(self, held: dict[str, Tensor], bias: Tensor | None = None) -> PackedMatrix:
        return PackedMatrix(self.coding, held[CODES], held[SCALES], held.get(ROW_SCALES), bias)

    def dequantize(self, held: dict[str, Tensor], inputs: int) -> Tensor:
        """To float32, with the inputs in their first order."""
        weight = dequantize(self.matrix(held), inputs, torch.float32)
        if not self.act_order:
            return weight
        return torch.empty_like(weight).scatter_(-1, held[ORDER].long().expand_as(weight), weight)
