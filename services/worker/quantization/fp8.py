"""FP8 (e4m3) weights. NAME holds the values, and NAME_scale their float32 scales.

Checkpoints have a scale for a whole matrix, a row, or a block of rows and columns. In memory every row has scales of
its own, so rows can be stacked and sharded like those of any other weight.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from kvbaton.errors import StartupError

from ..distributed.weight_shard import WeightShard, split_stack, stacked_shape
from ..kernels.fp8_ref import FP8, dequantize, quantize
from ..kernels.operands import Matrix
from .base import WeightLoader, check_shape
from .matrix import MatrixMethod

_SCALE = "_scale"
_STORED_SCALES = _SCALE, "_scale_inv"  # despite its name, the second is a multiplier too
_AT_ONCE = 1 << 22


class Fp8Method(MatrixMethod):
    """Holds FP8 values with a scale for each row, or for each group of a row's inputs."""

    label = "FP8"

    def load(
        self, loader: WeightLoader, shards: dict[str, WeightShard], bias: Tensor | None, experts: int = 0
    ) -> Matrix:
        shape = stacked_shape(shards)
        values = loader.allocate(*shape, dtype=FP8)
        scales = loader.allocate(*self._scale_shape(shape), dtype=torch.float32)
        own_values, own_scales = split_stack(values, shards), split_stack(scales, shards)
        for name, shard in shards.items():
            scale_shard = self._scale_shard(name, shard)
            targets = (
                loader.register(name, own_values[name], shard),
                loader.register(name + _SCALE, own_scales[name], scale_shard),
            )
            if not values.is_meta:
                for target, source in zip(targets, self._read(loader, name, shard, scale_shard), strict=True):
                    target.copy_(source)
        if experts:
            values, scales = (each.view(experts, -1, each.shape[-1]) for each in (values, scales))
        return Matrix(values, bias, scales)

    def dequantize(self, name: str, stored: Mapping[str, Tensor]) -> Tensor:
        if not self.is_stored(name, stored):
            return stored[name]
        return dequantize(stored[name], self._stored_scales(name, stored))

    def is_stored(self, name: str, stored: Mapping[str, Tensor]) -> bool:
        if not (values := stored[name]).is_floating_point() or values.itemsize > 1:
            return False
        if values.dtype != FP8 or values.ndim < 2:
            raise StartupError(
                f"weight {name} is {values.dtype}, and only matrices of float8_e4m3fn are supported"
            )
        return True

    def weight_of(self, name: str) -> str | None:
        """This also matches the scales of inputs, keys and values, which no update changes."""
        return next((name.removesuffix(each) for each in _STORED_SCALES if name.endswith(each)), None)

    def held_shapes(self, name: str, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        return {name: shape, name + _SCALE: self._scale_shape(shape)}

    def from_update(self, name: str, weight: Tensor) -> dict[str, Tensor]:
        if weight.dtype == FP8:  # its scales come as a tensor of their own
            return {name: weight}
        # On the host, because the KV pool leaves no GPU memory for a second model.
        values, scales = self._quantize(weight, torch.device("cpu"))
        return {name: values, name + _SCALE: scales}

    def from_checkpoint(self, name: str, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: stored[name], name + _SCALE: self._stored_scales(name, stored)}

    def _read(
        self, loader: WeightLoader, name: str, shard: WeightShard, scale_shard: WeightShard
    ) -> tuple[Tensor, Tensor]:
        """This rank's values and scales: as the checkpoint has them, or quantized now."""
        stored = loader.stored_tensors
        if stored and self.is_stored(name, stored):
            check_shape(name, stored[name].shape, shard.whole)
            values, scales = stored[name], self._stored_scales(name, stored)
        elif shard.dim < len(shard.whole) - 1:
            return self._quantize(loader.read(name, shard.whole, shard), self.device)
        else:  # whole rows are quantized, so that a row's scale does not depend on the TP size
            values, scales = self._quantize(loader.read(name, shard.whole, None), self.device)
        return shard.of(values), scale_shard.of(scales)

    def _quantize(self, weight: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
        """A few rows at a time, because the work takes 13 bytes for each value."""
        rows = weight.flatten(0, -2)
        values = torch.empty(rows.shape, dtype=FP8, device=device)
        scales = torch.empty(self._scale_shape(tuple(rows.shape)), device=device)
        for at in range(0, len(rows), step := max(1, _AT_ONCE // rows.shape[1])):
            some = slice(at, at + step)
            values[some], scales[some] = quantize(rows[some], self.config.group_size)
        return values.view(weight.shape), scales.view(*weight.shape[:-1], -1)

    def _stored_scales(self, name: str, stored: Mapping[str, Tensor]) -> Tensor:
        """A checkpoint's scales for a weight, repeated so that each row has its own."""
        if not (names := [name + each for each in _STORED_SCALES if name + each in stored]):
            raise StartupError(f"weight {name} is FP8, and has no {name}{_SCALE}")
        scales, held = stored[names[0]].float(), self._scale_shape(tuple(stored[name].shape))
        if scales.numel() == 1 and held[-1] == 1:
            return scales.reshape(()).expand(held)
        rows = self.config.block_rows or 1
        implied = [*held[:-2], -(-held[-2] // rows), held[-1]]
        if list(scales.shape) not in (implied, implied[:-1] if held[-1] == 1 else implied):
            raise StartupError(
                f"weight {names[0]} has shape {list(scales.shape)}, but the config implies {implied}"
            )
        return scales.view(implied).repeat_interleave(rows, -2)[..., : held[-2], :]

    def _scale_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        group = self.config.group_size
        return *shape[:-1], -(-shape[-1] // group) if group else 1

    def _scale_shard(self, name: str, shard: WeightShard) -> WeightShard:
        whole, group = self._scale_shape(shard.whole), self.config.group_size
        if shard.dim < len(whole) - 1:
            return shard._replace(whole=whole)
        (run,) = shard.runs
        if whole[-1] == 1:
            return WeightShard(whole, shard.dim, (range(1),))
        if len(run) < shard.whole[-1] and len(run) % group:
            raise StartupError(
                f"each rank would hold {len(run)} inputs of {name}, whose scales are for blocks of {group}; "
                "a smaller tp size would work"
            )
        return WeightShard(whole, shard.dim, (range(run.start // group, -(-run.stop // group)),))
