"""4-bit weights: integers (AWQ, GPTQ, W4A16), MXFP4 and NVFP4, all held as kernels/w4a16_ref.py lays them out.

The weight NAME is held as NAME_codes and NAME_code_scales, and in NVFP4 also NAME_row_scales. With act-order, a
group's inputs are scattered. They are held sorted by group, and NAME_order lists the input of each column.
"""

import math
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kvbaton.checkpoint.quant_config import QuantConfig
from kvbaton.errors import StartupError

from ..distributed.weight_shard import WeightShard, split_stack, stacked_shape
from ..kernels.dispatch import pair_for
from ..kernels.experts_ref import Routes
from ..kernels.operands import Epilogue, Norm
from ..kernels.w4a16_ref import BLOCK, SYMMETRIC_ZERO, Coding, PackedMatrix, dequantize, pack
from .base import LinearMethod, WeightLoader, check_shape
from .layouts import LAYOUTS, Quantized, StoredWeight
from .rounding import round_to_nearest

_CODES, _SCALES, _ROW_SCALES, _ORDER = _HELD = "_codes", "_code_scales", "_row_scales", "_order"
_LABELS = {"int4": "int4", "mxfp4": "MXFP4", "nvfp4": "NVFP4"}
_HOST = torch.device("cpu")
_AT_ONCE = 1 << 23


class FourBitWeights(NamedTuple):
    """A layer's matrix, and what must happen to its input first."""

    matrix: PackedMatrix
    order: Tensor | None  # [inputs], or [experts, inputs]
    gather: Callable[[Tensor], Tensor] | None = (
        None  # the inputs of all TP ranks, if `order` reaches into them
    )
    skipped: int = 0  # a rank holds whole blocks of columns, of which the first few may be another rank's


class FourBitMethod(LinearMethod[FourBitWeights]):
    """Reads any layout of layouts.py, or rounds an unquantized weight."""

    needs_experts = True

    def __init__(self, config: QuantConfig, device: torch.device) -> None:
        super().__init__(config, device)
        self.label, self._layout = _LABELS[config.method], LAYOUTS.get(config.layout)
        self._kernels = pair_for("w4a16", device.type)
        # Larger groups repeat their scales. The kernels copy a block's scales in words, so a lone one gets a zero.
        group = math.gcd(config.group_size, BLOCK)
        has_zeros = config.method == "int4" and (not config.symmetric or group == BLOCK)
        self.coding = Coding(config.method, group, has_zeros)
        self._sharing_an_order: list[list[str]] = []

    @property
    def held_form(self) -> Hashable:
        return self.coding, self.config.act_order

    def load(
        self, loader: WeightLoader, shards: dict[str, WeightShard], bias: Tensor | None, experts: int = 0
    ) -> FourBitWeights:
        held_shards = {name: self._held_shards(shard) for name, shard in shards.items()}
        dtypes = {_CODES: torch.uint8, _ROW_SCALES: torch.float32, _ORDER: torch.int32}
        dtypes |= {} if self.coding.kind == "int4" else {_SCALES: torch.uint8}
        stacks, targets = {}, {}
        for end in next(iter(held_shards.values())):
            own = {name + end: held_shards[name][end] for name in shards}
            stacks[end] = loader.allocate(*stacked_shape(own), dtype=dtypes.get(end))
            for name, target in split_stack(stacks[end], own).items():
                targets[name] = loader.register(name, target, own[name])
        if not stacks[_CODES].is_meta:
            for name, shard in shards.items():
                for end, source in self._read(loader, name, shard).items():
                    targets[name + end].copy_(source)
        if self.config.act_order:
            self._share_orders(list(shards), experts, targets)
        if experts:
            stacks = {end: stack.view(experts, -1, stack.shape[-1]) for end, stack in stacks.items()}
        matrix = PackedMatrix(self.coding, stacks[_CODES], stacks[_SCALES], stacks.get(_ROW_SCALES), bias)
        order = stacks[_ORDER][..., 0, :] if _ORDER in stacks else None
        return _for_own_columns(FourBitWeights(matrix, order), next(iter(shards.values())), loader)

    def apply(
        self, x: Tensor, weights: FourBitWeights, norm: Norm | None, epilogue: Epilogue, out: Tensor | None
    ) -> Tensor:
        if weights.order is not None:
            x, norm = (
                self._kernels.reorder(weights.gather(x) if weights.gather else x, weights.order, norm),
                None,
            )
        if weights.skipped:  # only in a row-parallel layer, which has no norm
            x = F.pad(x, (weights.skipped, 0))
        return self._kernels.linear(x, weights.matrix, norm, epilogue, out)

    def apply_experts(
        self, x: Tensor, weights: FourBitWeights, routes: Routes, *, per_token: bool, gated: bool
    ) -> Tensor:
        if weights.order is None:
            return self._kernels.grouped_matmul(x, weights.matrix, routes, per_token, gated)
        x = self._kernels.reorder_pairs(x, weights.order, routes, per_token)
        return self._kernels.grouped_matmul(x, weights.matrix, routes, False, gated)

    def dequantize(self, name: str, stored: Mapping[str, Tensor]) -> Tensor:
        if not self.is_stored(name, stored):
            if (weight := stored[name]).itemsize == 1 and weight.is_floating_point():
                raise StartupError(f"weight {name} is {weight.dtype}, and the config says {self.label}")
            return weight
        quantized = self._unpack(name, stored, _HOST)
        held = self._to_held(quantized)
        matrix = PackedMatrix(self.coding, held[_CODES], held[_SCALES], held.get(_ROW_SCALES))
        weight = dequantize(matrix, quantized.codes.shape[-1], torch.float32)
        return weight if quantized.groups is None else weight[..., held[_ORDER][0].argsort()]

    def is_stored(self, name: str, stored: Mapping[str, Tensor]) -> bool:
        if not (self._layout and name.endswith(self._layout.replaced)):
            return False
        codes = name.removesuffix(self._layout.replaced) + self._layout.ends[0]
        return codes in stored and (codes != name or stored[name].dtype == torch.uint8)

    def weight_of(self, name: str) -> str | None:
        if end := next((end for end in _HELD if name.endswith(end)), None):
            return name.removesuffix(end)
        for end in self._layout.ends if self._layout else ():
            if self._layout and name.endswith(end) and end != self._layout.replaced:
                return name.removesuffix(end) + self._layout.replaced
        return None

    def packed_shapes(self, stored: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
        names = dict.fromkeys(self.weight_of(name) or name for name in stored)
        return {name: self._stored_shape(name, stored) for name in names if self.is_stored(name, stored)}

    def stacking_key(self, name: str, stored: Mapping[str, Tensor]) -> Hashable:
        """Modules share a matmul only if they take their inputs in the same order."""
        if not (self.config.act_order and self._layout and self.is_stored(name, stored)):
            return None
        parts = self._parts(name, stored, _HOST)
        return tuple(parts[self._layout.groups].tolist()) if self._layout.groups in parts else None

    def held_shapes(self, name: str, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        *rows, inputs = shape
        (kind, group, has_zeros), width = self.coding, inputs + -inputs % BLOCK
        shapes = {
            name + _CODES: (*rows, width // 2),
            name + _SCALES: (*rows, width // group * (1 + has_zeros)),
        }
        if kind == "nvfp4":
            shapes[name + _ROW_SCALES] = *rows, 1
        if self.config.act_order:
            shapes[name + _ORDER] = *rows[:-1], 1, inputs
        return shapes

    def from_update(self, name: str, weight: Tensor) -> dict[str, Tensor]:
        # On the host, because the KV pool leaves no GPU memory for a second model.
        return {name + end: held for end, held in self._quantize(weight, _HOST).items()}

    def from_checkpoint(self, name: str, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name + end: held for end, held in self._to_held(self._unpack(name, stored, _HOST)).items()}

    def check_update(self, tensors: Mapping[str, Tensor]) -> str | None:
        for names in self._sharing_an_order:
            if not (orders := [tensors[name + _ORDER].cpu() for name in names if name + _ORDER in tensors]):
                continue
            if len(orders) < len(names) or not all(torch.equal(order, orders[0]) for order in orders):
                return f"{' and '.join(names)} share an order of inputs, so they must come together, with equal ones"
            if (orders[0].sort().values != torch.arange(orders[0].shape[-1])).any():
                return f"weight {names[0]}{_ORDER} does not list each input once"
        return None

    def _held_shards(self, shard: WeightShard) -> dict[str, WeightShard]:
        """By the ends of their names."""
        shards = {}
        for end, whole in self.held_shapes("", shard.whole).items():
            by_columns = shard.dim == len(whole) - 1
            if end in (_CODES, _SCALES) and by_columns:
                (run,), each = shard.runs, whole[-1] // -(-shard.whole[-1] // BLOCK)
                own = range(run.start // BLOCK * each, -(-run.stop // BLOCK) * each)
                shards[end] = WeightShard(whole, shard.dim, (own,))
            elif by_columns or whole[shard.dim] != shard.whole[shard.dim]:
                shards[end] = WeightShard(whole, 0, (range(whole[0]),))
            else:
                shards[end] = shard._replace(whole=whole)
        return shards

    def _read(self, loader: WeightLoader, name: str, shard: WeightShard) -> dict[str, Tensor]:
        """This rank's held tensors: as the checkpoint has them, or rounded now."""
        if self.is_stored(name, stored := loader.stored_tensors):
            check_shape(name, self._stored_shape(name, stored), shard.whole)
            held = self._to_held(self._unpack(name, stored, self.device))
        elif shard.dim < len(shard.whole) - 1:
            return self._quantize(loader.read(name, shard.whole, shard), self.device)
        else:  # whole rows are rounded, so that the groups do not depend on the TP size
            held = self._quantize(loader.read(name, shard.whole, None), self.device)
        return {end: own.of(held[end]) for end, own in self._held_shards(shard).items()}

    def _share_orders(self, names: list[str], experts: int, targets: dict[str, Tensor]) -> None:
        each = max(1, len(names) // max(1, experts))
        for first, *others in (sharing := [names[at : at + each] for at in range(0, len(names), each)]):
            order = targets[first + _ORDER]
            if not order.is_meta and not all(torch.equal(targets[name + _ORDER], order) for name in others):
                raise StartupError(
                    f"{first} and {others[-1]} of one expert have different g_idx, which is not supported"
                )
        self._sharing_an_order += sharing

    def _parts(self, name: str, stored: Mapping[str, Tensor], device: torch.device) -> StoredWeight:
        assert self._layout
        return StoredWeight(stored, name.removesuffix(self._layout.replaced), device, self.config.group_size)

    def _stored_shape(self, name: str, stored: Mapping[str, Tensor]) -> tuple[int, ...]:
        assert self._layout
        try:
            return self._layout.shape(self._parts(name, stored, _HOST))
        except (IndexError, TypeError, ValueError):
            raise StartupError(
                f"the tensors of weight {name} are not in the {self.config.layout} layout"
            ) from None

    def _unpack(self, name: str, stored: Mapping[str, Tensor], device: torch.device) -> Quantized:
        """A stored weight, checked against the config. It has `groups` only if they are scattered."""
        assert self._layout
        parts, shape = self._parts(name, stored, device), self._stored_shape(name, stored)
        quantized, inputs = self._layout.read(parts, *shape), shape[-1]
        if self.coding.kind == "int4" and (quantized.zeros is None) != self.config.symmetric:
            has, kind = ("has", "symmetric") if self.config.symmetric else ("lacks", "asymmetric")
            raise StartupError(f"weight {name} {has} zero points, and the config says {kind}")
        if self.coding.kind == "nvfp4" and int(quantized.scales.max()) >= 0x7F:
            raise StartupError(f"weight {name} has scales that are negative or not numbers")
        if not self._layout.groups or self._layout.groups not in parts:
            return quantized
        groups = parts.read(self._layout.groups, (inputs,), torch.int32, torch.int64)
        in_order = torch.arange(inputs, device=device) // (self.config.group_size or inputs)
        if (groups == in_order).all():
            return quantized
        if not self.config.act_order:
            raise StartupError(
                f"weight {name} has a g_idx that reorders its inputs, and the config has no act-order"
            )
        if (groups.sort().values != in_order).any():
            raise StartupError(
                f"weight {name} has a g_idx whose groups are not of {self.config.group_size} inputs"
            )
        return quantized._replace(groups=groups)

    def _to_held(self, quantized: Quantized, group_size: int = 0) -> dict[str, Tensor]:
        """By the ends of their names. `group_size` is that of `quantized`, by default the config's."""
        codes, scales, zeros, row_scales, groups = quantized
        inputs, group, held = codes.shape[-1], self.coding.group, {}
        if self.config.act_order:
            order = (
                torch.arange(inputs, device=codes.device) if groups is None else groups.argsort(stable=True)
            )
            codes, held[_ORDER] = codes[..., order], order.int().expand(*codes.shape[:-2], 1, -1)
        sources = torch.arange(0, inputs, group, device=codes.device) // (
            group_size or self.config.group_size or inputs
        )
        padding = -inputs % BLOCK // group
        scales = F.pad(scales[..., sources], (0, padding))
        if self.coding.zeros:
            zeros = (
                torch.full_like(scales, SYMMETRIC_ZERO)
                if zeros is None
                else F.pad(zeros[..., sources], (0, padding))
            )
            scales = torch.stack([scales, zeros.to(scales.dtype)], -1).flatten(-2)
        held |= {_CODES: pack(F.pad(codes, (0, -inputs % BLOCK))), _SCALES: scales}
        return held if row_scales is None else held | {_ROW_SCALES: row_scales}

    def _quantize(self, weight: Tensor, device: torch.device) -> dict[str, Tensor]:
        """A few rows at a time, because the work takes about 20 bytes for each value."""
        rows, inputs, parts = weight.flatten(0, -2), weight.shape[-1], []
        for some in rows.split(max(1, _AT_ONCE // inputs)):
            rounded = round_to_nearest(F.pad(some, (0, -inputs % self.coding.group)), self.coding)
            held = self._to_held(rounded._replace(codes=rounded.codes[:, :inputs]), self.coding.group)
            parts.append({end: tensor.to(device) for end, tensor in held.items()})
        return {
            end: parts[0][end].expand(shape)
            if end == _ORDER
            else torch.cat([part[end] for part in parts]).view(shape)
            for end, shape in self.held_shapes("", tuple(weight.shape)).items()
        }


def _for_own_columns(weights: FourBitWeights, shard: WeightShard, loader: WeightLoader) -> FourBitWeights:
    """With act-order, a row-parallel layer is divided in the sorted order, so each rank needs inputs of the others."""
    inputs = shard.whole[-1]
    if shard.shape[-1] == inputs:
        return weights
    (run,), ranks = shard.runs, loader.ranks
    if weights.order is not None:
        weights = weights._replace(
            order=weights.order[run.start : run.stop],
            gather=lambda x: ranks.all_reduce_tp(F.pad(x, (run.start, inputs - run.stop))),
        )
    return weights._replace(skipped=run.start % BLOCK)
