"""4-bit weights: integers (AWQ, GPTQ, W4A16), MXFP4 and NVFP4. layouts.py reads them, and packing.py holds them."""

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
from ..kernels.w4a16_ref import BLOCK, PackedMatrix
from .base import LinearMethod, WeightLoader, check_shape
from .layouts import LAYOUTS, Layout, Quantized, StoredWeight
from .packing import CODES, HELD, ORDER, Packing

_LABELS = {"int4": "int4", "mxfp4": "MXFP4", "nvfp4": "NVFP4"}
_HOST = torch.device("cpu")


class FourBitWeights(NamedTuple):
    """A layer's matrix, and what must happen to its input first."""

    matrix: PackedMatrix
    order: Tensor | None  # [inputs], or [experts, inputs]
    gather: Callable[[Tensor], Tensor] | None = None  # brings the inputs of the other TP ranks
    skipped: int = 0  # a rank holds whole blocks of columns, of which the first few may be another rank's


class FourBitMethod(LinearMethod[FourBitWeights]):
    """Reads any layout of layouts.py, or rounds an unquantized weight."""

    needs_experts = True

    def __init__(self, config: QuantConfig, device: torch.device) -> None:
        super().__init__(config, device)
        self.label, self._layout = _LABELS[config.method], LAYOUTS.get(config.layout)
        self._kernels, self.packing = pair_for("w4a16", device.type), Packing.of(config)
        self._sharing_an_order: list[list[str]] = []

    @property
    def held_form(self) -> Hashable:
        return self.packing

    def load(
        self, loader: WeightLoader, shards: dict[str, WeightShard], bias: Tensor | None, experts: int = 0
    ) -> FourBitWeights:
        held_shards = {name: self.packing.shards(shard) for name, shard in shards.items()}
        dtypes, stacks, targets = self.packing.dtypes(), {}, {}
        for end in next(iter(held_shards.values())):
            own = {name + end: held_shards[name][end] for name in shards}
            stacks[end] = loader.allocate(*stacked_shape(own), dtype=dtypes[end])
            for name, target in split_stack(stacks[end], own).items():
                targets[name] = loader.register(name, target, own[name])
        if not stacks[CODES].is_meta:
            for name, shard in shards.items():
                for end, source in self._read(loader, name, shard).items():
                    targets[name + end].copy_(source)
        if self.config.act_order:
            self._share_orders(list(shards), experts, targets)
        if experts:
            stacks = {end: stack.view(experts, -1, stack.shape[-1]) for end, stack in stacks.items()}
        order = stacks[ORDER][..., 0, :] if ORDER in stacks else None
        weights = FourBitWeights(self.packing.matrix(stacks, bias), order)
        return _for_own_columns(weights, next(iter(shards.values())), loader)

    def apply(
        self, x: Tensor, weights: FourBitWeights, norm: Norm | None, epilogue: Epilogue, out: Tensor | None
    ) -> Tensor:
        if weights.gather:
            x = weights.gather(x)
        if weights.order is not None:
            x, norm = self._kernels.reorder(x, weights.order, norm), None
        if weights.skipped:  # only in a row-parallel layer, which has no norm
            x = F.pad(x, (weights.skipped, 0))
        return self._kernels.linear(x, weights.matrix, norm, epilogue, out)

    def apply_experts(
        self, x: Tensor, weights: FourBitWeights, routes: Routes, *, per_token: bool, activation: str | None
    ) -> Tensor:
        if weights.order is None:
            return self._kernels.grouped_matmul(x, weights.matrix, routes, per_token, activation)
        x = self._kernels.reorder_pairs(x, weights.order, routes, per_token)
        return self._kernels.grouped_matmul(x, weights.matrix, routes, False, activation)

    def dequantize(self, name: str, stored: Mapping[str, Tensor]) -> Tensor:
        if not self.is_stored(name, stored):
            if (weight := stored[name]).itemsize == 1 and weight.is_floating_point():
                raise StartupError(f"weight {name} is {weight.dtype}, and the config says {self.label}")
            return weight
        return self.packing.dequantize(
            self._repack(name, stored, _HOST), self._stored_shape(name, stored)[-1]
        )

    def is_stored(self, name: str, stored: Mapping[str, Tensor]) -> bool:
        if not (self._layout and name.endswith((layout := self._layout_of(name)).replaced)):
            return False
        codes = name.removesuffix(layout.replaced) + layout.ends[0]
        return codes in stored and (codes != name or stored[name].dtype == torch.uint8)

    def weight_of(self, name: str) -> str | None:
        if end := next((end for end in HELD if name.endswith(end)), None):
            return name.removesuffix(end)
        if not self._layout:
            return None
        layout = self._layout_of(name.rpartition("_")[0])
        ends, replaced = layout.ends, layout.replaced
        return next(
            (name.removesuffix(end) + replaced for end in ends if name.endswith(end) and end != replaced),
            None,
        )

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
        return {name + end: each for end, each in self.packing.shapes(shape).items()}

    def from_update(self, name: str, weight: Tensor) -> dict[str, Tensor]:
        # On the host, because the KV pool leaves no GPU memory for a second model.
        return {name + end: held for end, held in self.packing.quantize(weight, _HOST).items()}

    def from_checkpoint(self, name: str, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name + end: held for end, held in self._repack(name, stored, _HOST).items()}

    def check_update(self, tensors: Mapping[str, Tensor]) -> str | None:
        for names in self._sharing_an_order:
            if not (orders := [tensors[name + ORDER].cpu() for name in names if name + ORDER in tensors]):
                continue
            if len(orders) < len(names) or not all(torch.equal(order, orders[0]) for order in orders):
                return f"{' and '.join(names)} share an order of inputs, so they must come together, with equal ones"
            if (orders[0].sort().values != torch.arange(orders[0].shape[-1])).any():
                return f"weight {names[0]}{ORDER} does not list each input once"
        return None

    def _read(self, loader: WeightLoader, name: str, shard: WeightShard) -> dict[str, Tensor]:
        """This rank's held tensors: as the checkpoint has them, or rounded now."""
        if self.is_stored(name, stored := loader.stored_tensors):
            check_shape(name, self._stored_shape(name, stored), shard.whole)
            held = self._repack(name, stored, self.device)
        elif shard.dim < len(shard.whole) - 1:
            return self.packing.quantize(loader.read(name, shard.whole, shard), self.device)
        else:  # whole rows are rounded, so that the groups do not depend on the TP size
            held = self.packing.quantize(loader.read(name, shard.whole, None), self.device)
        return {end: own.of(held[end]) for end, own in self.packing.shards(shard).items()}

    def _share_orders(self, names: list[str], experts: int, targets: dict[str, Tensor]) -> None:
        """Modules that are multiplied as one, which of experts are those of each, use the first one's order."""
        each = max(1, len(names) // max(1, experts))
        for first, *others in (sharing := [names[at : at + each] for at in range(0, len(names), each)]):
            order = targets[first + ORDER]
            if not order.is_meta and not all(torch.equal(targets[name + ORDER], order) for name in others):
                raise StartupError(
                    f"{first} and {others[-1]} of one expert have different g_idx, which is not supported"
                )
        self._sharing_an_order += sharing

    def _layout_of(self, name: str) -> Layout:
        assert self._layout
        return self._layout.fused if self._layout.fused and name.endswith("_proj") else self._layout

    def _parts(self, name: str, stored: Mapping[str, Tensor], device: torch.device) -> StoredWeight:
        return StoredWeight(
            stored, name.removesuffix(self._layout_of(name).replaced), device, self.config.group_size
        )

    def _stored_shape(self, name: str, stored: Mapping[str, Tensor]) -> tuple[int, ...]:
        try:
            return self._layout_of(name).shape(self._parts(name, stored, _HOST))
        except (IndexError, TypeError, ValueError):
            raise StartupError(
                f"the tensors of weight {name} are not in the {self.config.layout} layout"
            ) from None

    def _unpack(self, name: str, stored: Mapping[str, Tensor], device: torch.device) -> Quantized:
        """A stored weight, checked against the config. It has `groups` only if they are scattered."""
        layout = self._layout_of(name)
        parts, shape = self._parts(name, stored, device), self._stored_shape(name, stored)
        quantized, inputs = layout.read(parts, *shape), shape[-1]
        if self.config.method == "int4" and (quantized.zeros is None) != self.config.symmetric:
            has, kind = ("has", "symmetric") if self.config.symmetric else ("lacks", "asymmetric")
            raise StartupError(f"weight {name} {has} zero points, and the config says {kind}")
        if self.config.method == "nvfp4" and int(quantized.scales.max()) >= 0x7F:
            raise StartupError(f"weight {name} has scales that are negative or not numbers")
        if not layout.groups or layout.groups not in parts:
            return quantized
        groups = parts.read(layout.groups, (inputs,), torch.int32, torch.int64)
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

    def _repack(self, name: str, stored: Mapping[str, Tensor], device: torch.device) -> dict[str, Tensor]:
        return self.packing.pack(self._unpack(name, stored, device), self.config.group_size)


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
