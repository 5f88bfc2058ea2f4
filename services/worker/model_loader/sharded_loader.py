"""Fills a store with a rank's part of the weights."""

import copy
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from kvbaton.checkpoint.quant_config import Fp8
from kvbaton.errors import StartupError

from ..distributed.collectives import Ranks
from ..kernels.fp8_ref import FP8
from ..kernels.operands import Linear
from ..kvcache.layout import KVLayout
from ..quantization.fp8 import SCALE, quantise_weight, scale_shape
from .parameters import Parameters
from .safetensors_reader import Part, Weights


class QuantConfig(NamedTuple):
    """What is held in FP8."""

    stored: Fp8 | None = None  # the layers' matrices that the checkpoint has so
    others: bool = False  # its others too
    kv: bool = False


WIDE = QuantConfig()


class Loader:
    """It stacks the matrices that share an input. Layers claim room in the pool from `storage`."""

    def __init__(
        self,
        weights: Weights,
        store: Parameters,
        page_size: int = 1,
        ranks: Ranks | None = None,
        quant_config: QuantConfig = WIDE,
    ) -> None:
        self.store, self.ranks, self._quant_config = store, ranks or Ranks(), quant_config
        self.storage = KVLayout(page_size, store.dtype, FP8 if quant_config.kv else None)
        if quant_config.stored or quant_config.others:
            store.group = (quant_config.stored or Fp8()).inputs
        self._read_from(weights, listed=True)
        store.unused = weights.shapes()

    def beside(self, weights: Weights) -> "Loader":
        """For a draft. Its weights are in the same store, and updates do not know them."""
        other = self.wide()
        other._read_from(weights, listed=False)
        return other

    def wide(self) -> "Loader":
        """For a part of the model whose products cannot take FP8."""
        other = copy.copy(self)
        other._quant_config = WIDE
        return other

    def _read_from(self, weights: Weights, *, listed: bool) -> None:
        self._weights, self._listed, self._stored = weights, listed, set(weights.shapes())
        self._read: set[str] = set()
        self._stored_as: dict[
            str, str
        ] = {}  # for weights that are stored under the name that is tied to them
        self.stores_weights = bool(self._stored)

    def has(self, name: str) -> bool:
        return name in self._stored

    def unread(self) -> set[str]:
        return self._stored - self._read

    def stored(self, *spellings: str) -> str:
        """The first of these that starts the name of a stored weight; failing that, the first."""
        return next(
            (each for each in spellings if any(name.startswith(each) for name in self._stored)), spellings[0]
        )

    def tie(self, alias: str, name: str) -> bool:
        """For two weights that the config ties. Returns whether they are one, which is then loaded as `name`.

        As in `transformers`, either may be the one that is stored, and two that are stored and differ stay two.
        """
        if self._weights.differ(name, alias):
            self.store.untied[alias] = name
            return False
        self.store.tied[alias] = name
        if self.has(alias) and not self.has(name):
            self._stored_as[name] = alias
            self.store.unused[name] = self.store.unused.pop(alias)
        return True

    def linear(
        self,
        parent: str,
        outputs: dict[str, int],
        inputs: int,
        bias: bool = False,
        rows: Mapping[str, tuple[range, ...]] | None = None,
        columns: range | None = None,
    ) -> Linear:
        """Sizes are the whole model's. This rank holds `rows` of some outputs, or `columns` of the inputs."""

        def part(name: str, *rest: int) -> Part:
            if columns is not None and rest:
                return Part((outputs[name], *rest), 1, (columns,))
            return Part((outputs[name], *rest), 0, (rows or {}).get(name, (range(outputs[name]),)))

        def parts(suffix: str, *rest: int) -> dict[str, Part]:
            return {f"{parent}{name}.{suffix}": part(name, *rest) for name in outputs}

        if bias and columns is not None and self.ranks.column:  # the ranks' results are summed
            self._read.update(f"{parent}{name}.bias" for name in outputs)
            bias = False
        stack = self.stack(parts("weight", inputs))
        if stack.scales is None:
            self.store.matrices.append(stack.weight)
        return stack._replace(bias=self.wide().stack(parts("bias")).weight if bias else None)

    def stack(self, parts: dict[str, Part]) -> Linear:
        """One weight of these, joined along their first dimension. It is FP8 only if all may be."""
        heights = [part.shape[0] for part in parts.values()]
        shape, quant_config = (sum(heights), *next(iter(parts.values())).shape[1:]), self._quant_config
        if not (quant_config.others or (quant_config.stored and all(map(self._weights.is_fp8, parts)))):
            stack = self.store.allocate(*shape)
            for (name, part), target in zip(parts.items(), stack.split(heights), strict=True):
                self.fill(name, target, part)
            return Linear(stack, None)
        values = self.store.allocate(*shape, dtype=FP8)
        scales = self.store.allocate(*scale_shape(shape, self.store.group or 0), dtype=torch.float32)
        for (name, part), *targets in zip(
            parts.items(), values.split(heights), scales.split(heights), strict=True
        ):
            self._fill_scaled(name, part, *targets)
        return Linear(values, None, scales)

    def tensor(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.fill(name, self.store.allocate(*shape, dtype=dtype))

    def part(self, name: str, part: Part, dtype: torch.dtype | None = None) -> Tensor:
        return self.fill(name, self.store.allocate(*part.shape, dtype=dtype), part)

    def fill(self, name: str, target: Tensor, part: Part | None = None) -> Tensor:
        """Load a weight into `target`, a contiguous part of what `store.allocate` gave."""
        stored = self._stored_as.get(name, name)
        self._weights.fill(stored, target, part if part and part.shape != part.whole else None)
        return self._list(name, target, part)

    def _fill_scaled(self, name: str, part: Part, values: Tensor, scales: Tensor) -> None:
        group = self.store.group or 0
        of_scales = _part_of_scales(name, part, group)
        if not values.is_meta:
            for target, own in zip((values, scales), self._own_scaled(name, part, of_scales), strict=True):
                target.copy_(own)
        self._list(name, values, part)
        self._list(name + SCALE, scales, of_scales)

    def _own_scaled(self, name: str, part: Part, of_scales: Part) -> tuple[Tensor, Tensor]:
        store = self.store
        if not (found := self._weights.scaled(name, part.whole)):
            # Whole rows, because a row's scale must not depend on how ranks divide it.
            rows = part if part.dim < len(part.whole) - 1 else None
            wide = torch.empty(rows.shape if rows else part.whole, dtype=store.dtype, device=store.device)
            self._weights.fill(name, wide, rows)
            found = quantise_weight(wide, store.group or 0, store.device)
            if rows:
                return found
        return part.of(found[0]), of_scales.of(found[1])

    def _list(self, name: str, target: Tensor, part: Part | None) -> Tensor:
        self._read.add(name)
        if self._listed:
            self.store.named[name] = target
            self.store.unused.pop(name, None)
            if part and part.shape != part.whole:
                self.store.parts[name] = part
        return target


def _part_of_scales(name: str, part: Part, group: int) -> Part:
    whole = scale_shape(part.whole, group)
    if part.dim < len(whole) - 1:
        return part._replace(whole=whole)
    (run,) = part.runs
    if whole[-1] == 1:
        return Part(whole, part.dim, (range(1),))
    if len(run) < part.whole[-1] and len(run) % group:
        raise StartupError(
            f"each rank would hold {len(run)} inputs of {name}, whose scales are for blocks of {group}; "
            "a smaller tp size would work"
        )
    return Part(whole, part.dim, (range(run.start // group, -(-run.stop // group)),))
