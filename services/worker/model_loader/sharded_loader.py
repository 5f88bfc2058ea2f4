"""Loads one rank's shards of the weights into its `Parameters`."""

import copy
from collections.abc import Hashable, Mapping
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvbaton.checkpoint.quant_config import UNQUANTIZED
from kvbaton.checkpoint.weight_names import is_head

from ..attention.registry import attention_backend
from ..distributed.collectives import Ranks
from ..distributed.weight_shard import WeightShard, stacked_shape
from ..kernels.operands import Matrix
from ..kvcache.layout import KVLayout
from ..quantization.base import LinearMethod
from ..quantization.concatenated import ConcatenatedMethod
from ..quantization.formats import WeightFormats
from ..quantization.unquantized import UnquantizedMethod
from .parameters import Parameters, QuantizedWeight
from .safetensors_reader import Weights


class LoadOptions(NamedTuple):
    """The settings that a model's layers are built for."""

    page_size: int = 1
    kv_dtype: torch.dtype | None = None  # by default the model's
    quantize_all: bool = False  # also quantize the linear layers that the checkpoint has unquantized
    attention: str = "auto"


_DEFAULTS = LoadOptions()


class Loader:
    """Gives a model's layers their weights, their entries in the KV layout, and the attention back end."""

    def __init__(
        self,
        weights: Weights,
        params: Parameters,
        options: LoadOptions = _DEFAULTS,
        ranks: Ranks | None = None,
    ) -> None:
        self.params, self.ranks, self._quantize_all = params, ranks or Ranks(), options.quantize_all
        self.kv_layout = KVLayout(options.page_size, params.dtype, options.kv_dtype)
        self.attention = attention_backend(options.attention, params.device)
        self.unquantized = UnquantizedMethod(UNQUANTIZED, params.device)
        self._formats = params.formats
        self._read_from(weights, is_draft=False)
        params.unused = weights.shapes()

    def for_draft(self, weights: Weights) -> "Loader":
        """A draft shares the target's memory and KV layout. It is never quantized, and updates do not reach it."""
        other = copy.copy(self)
        other._read_from(weights, is_draft=True)
        other._formats = WeightFormats((), self.params.device)
        return other

    def for_own_draft(self, ranks: Ranks) -> "Loader":
        """For a draft that the target's checkpoint holds. It has the target's format, but takes no updates."""
        other = copy.copy(self)
        other._read_from(self._weights, is_draft=True)
        other.ranks = ranks
        return other

    def _read_from(self, weights: Weights, *, is_draft: bool) -> None:
        self._weights, self._is_draft, self._stored = weights, is_draft, set(weights.shapes())
        self._read: set[str] = set()
        self._stored_as: dict[str, str] = {}  # for weights that are stored under the name of their alias

    @property
    def stored_tensors(self) -> Mapping[str, Tensor]:
        return self._weights.tensors

    def has(self, name: str) -> bool:
        return name in self._stored

    def unread(self) -> set[str]:
        return self._stored - self._read

    def stored(self, *spellings: str) -> str:
        """The first of these that starts the name of a stored weight; failing that, the first."""
        names = self._stored
        return next(
            (each for each in spellings if any(name.startswith(each) for name in names)), spellings[0]
        )

    def tie(self, alias: str, name: str) -> bool:
        """For two weights that the config ties. Returns whether they are one, which is then loaded as `name`.

        As in `transformers`, either may be the one that is stored, and two that are stored and differ stay two.
        """
        if self._weights.differ(name, alias):
            self.params.untied[alias] = name
            return False
        self.params.tied[alias] = name
        if self.has(alias) and not self.has(name):
            self._stored_as[name] = alias
            self.params.unused[name] = self.params.unused.pop(alias)
        return True

    def stack(
        self, shards: dict[str, WeightShard], bias: Tensor | None = None, experts: int = 0
    ) -> tuple[LinearMethod[Any], Any]:
        """Load weights as one, as `LinearMethod.load` does.

        A dense layer whose weights differ in form is loaded in parts. Experts are quantized only if all are, alike.
        """
        if experts:
            first_method, *others = set(map(self._method_for, shards))
            return self._load(self.unquantized if others else first_method, shards, bias, experts)

        def form(name: str) -> tuple[LinearMethod[Any], Hashable]:
            return (method := self._method_for(name)), method.stacking_key(name, self.stored_tensors)

        parts, first = [], 0
        for (method, _), names in groupby(shards, form):
            own = {name: shards[name] for name in names}
            rows = stacked_shape(own)[0]
            parts.append(self._load(method, own, None if bias is None else bias[first : first + rows], 0))
            first += rows
        return parts[0] if len(parts) == 1 else (ConcatenatedMethod(UNQUANTIZED, self.params.device), parts)

    def _method_for(self, name: str) -> LinearMethod[Any]:
        formats, stored = self._formats, self.stored_tensors
        if method := formats.stored_in(name, stored) if stored else formats.configured_for(name):
            return method
        rounded = formats.methods and self._quantize_all and not is_head(name)
        return formats.methods[0] if rounded else self.unquantized

    def _load(
        self, method: LinearMethod[Any], shards: dict[str, WeightShard], bias: Tensor | None, experts: int
    ) -> tuple[LinearMethod[Any], Any]:
        if quantized := method is not self.unquantized:
            self._read.update(shards)
        if quantized and not self._is_draft:
            for name, shard in shards.items():
                self.params.quantized[name] = QuantizedWeight(method, shard.whole)
                self.params.unused.pop(name, None)
        return method, method.load(self, shards, bias, experts)

    def bias(self, modules: dict[str, WeightShard]) -> Tensor | None:
        """The stacked bias of these modules. Of a row-parallel layer only one rank has it, as results are summed."""
        shards = {
            f"{module}.bias": WeightShard(whole[:1], 0, (range(whole[0]),) if dim else runs)
            for module, (whole, dim, runs) in modules.items()
        }
        if self.ranks.tp_rank and any(shard.dim for shard in modules.values()):
            self._read.update(shards)
            return None
        return self.unquantized.load(self, shards, None).weight

    def matrix(self, parent: str, outputs: dict[str, int], inputs: int) -> Matrix:
        """Whole, unquantized modules with biases, stacked, for a model that calls torch's matmul itself."""
        modules = module_shards(parent, outputs, inputs)
        return self.unquantized.load(self, weight_shards(modules), self.bias(modules))

    def tensor(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.fill(name, self.allocate(*shape, dtype=dtype))

    def shard(self, name: str, shard: WeightShard, dtype: torch.dtype | None = None) -> Tensor:
        return self.fill(name, self.allocate(*shard.shape, dtype=dtype), shard)

    # The rest is the `WeightLoader` protocol.

    def allocate(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.params.allocate(*shape, dtype=dtype)

    def read(self, name: str, shape: tuple[int, ...], shard: WeightShard | None) -> Tensor:
        out = torch.empty(shard.shape if shard else shape, dtype=self.params.dtype, device=self.params.device)
        self._weights.fill(name, out, shard)
        return out

    def fill(self, name: str, target: Tensor, shard: WeightShard | None = None) -> Tensor:
        stored = self._stored_as.get(name, name)
        self._weights.fill(stored, target, shard if shard and shard.shape != shard.whole else None)
        return self.register(name, target, shard)

    def register(self, name: str, target: Tensor, shard: WeightShard | None) -> Tensor:
        self._read.add(name)
        if not self._is_draft:
            self.params.named[name] = target
            self.params.unused.pop(name, None)
            if shard and shard.shape != shard.whole:
                self.params.shards[name] = shard
        return target


def module_shards(
    parent: str,
    outputs: dict[str, int],
    inputs: int,
    rows: Mapping[str, tuple[range, ...]] | None = None,
    columns: range | None = None,
) -> dict[str, WeightShard]:
    """This rank's shard of each module's weight, by the module's full name. Sizes are the whole model's.

    A column-parallel layer holds `rows` of each weight, and a row-parallel layer `columns` of the inputs.
    """
    if columns is not None:
        return {parent + name: WeightShard((size, inputs), 1, (columns,)) for name, size in outputs.items()}
    return {
        parent + name: WeightShard((size, inputs), 0, (rows or {}).get(name, (range(size),)))
        for name, size in outputs.items()
    }


def weight_shards(modules: dict[str, WeightShard]) -> dict[str, WeightShard]:
    return {f"{module}.weight": shard for module, shard in modules.items()}
