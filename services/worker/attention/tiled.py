"""The two built-in back ends: our Triton kernels, and their torch references. Both cut prefill rows into tiles."""

from functools import cached_property
from importlib import import_module
from types import ModuleType

import numpy as np
from torch import Tensor

from ..kernels.mla_up import UpProjection
from ..kernels.operands import Batch, BatchShape, StateRows
from ..kernels.recurrent_operands import Recurrence
from ..kernels.sparse_ref import Sparsity
from ..kernels.tiles import TILE_TOKENS, TileMetadata
from .base import AttentionBackend


class _TiledBackend(AttentionBackend):
    _suffix: str  # of its modules in kernels/, which are imported when a model first needs them

    def metadata_size(self, shape: BatchShape) -> int:
        """Two words a tile. Each prefill row may end in a tile that is not full."""
        return (
            2 * ((shape.tokens + (TILE_TOKENS - 1) * shape.prefills) // TILE_TOKENS) if shape.prefills else 0
        )

    def prepare(self, starts: np.ndarray, sizes: np.ndarray, shape: BatchShape, words: np.ndarray) -> None:
        if not shape.prefills or not len(longer := np.flatnonzero(sizes > 1)):
            return
        first = decodes = int(longer[0])
        tiles = []
        for start, size in zip(starts[decodes:].tolist(), sizes[decodes:].tolist(), strict=True):
            tiles += [
                (start + at, first + at, min(TILE_TOKENS, size - at)) for at in range(0, size, TILE_TOKENS)
            ]
            first += size
        # The tiles with the longest context go first, so that the short ones fill the gaps at the end.
        words[: 2 * len(tiles)] = [word for tile in sorted(tiles, reverse=True) for word in tile[1:]]

    def metadata(self, words: Tensor, shape: BatchShape) -> TileMetadata:
        return TileMetadata(words.view(len(words) // 2, 2))

    def attend(
        self,
        queries: Tensor,
        pool: Tensor,
        layer: int,
        batch: Batch,
        scale: float | None,
        window: int,
        sinks: Tensor | None = None,
    ) -> Tensor:
        return self._paged.attend(queries, pool, layer, batch, scale, window, sinks)

    def attend_mla(
        self,
        queries: Tensor,
        up: UpProjection,
        pool: Tensor,
        layer: int,
        batch: Batch,
        scale: float,
        chosen: Tensor | None,
    ) -> Tensor:
        plain, rotary = queries.tensor_split([up.key_dim], 2)
        return up.values(self._mla.attend(up.absorb(plain), rotary, pool, layer, batch, scale, chosen))

    def attend_sparse(
        self,
        queries: Tensor,
        pool: Tensor,
        layer: int,
        batch: Batch,
        means: Tensor,
        sparsity: Sparsity,
        scale: float,
    ) -> Tensor:
        self._sparse.compress(pool, layer, batch, means, sparsity)
        return self._sparse.attend(queries, pool, layer, batch, means, sparsity, scale)

    def attend_linear(
        self, projected: Tensor, layer: Recurrence, conv_state: StateRows, ssm_state: StateRows, batch: Batch
    ) -> Tensor:
        mixed = self._convolution.convolve(projected, layer, conv_state, batch)
        return self._recurrent.recur(mixed, projected, layer, ssm_state, batch)

    def _import(self, name: str) -> ModuleType:
        return import_module(f"..kernels.{name}{self._suffix}", __package__)

    _paged = cached_property(lambda self: self._import("attention"))
    _mla = cached_property(lambda self: self._import("mla"))
    _sparse = cached_property(lambda self: self._import("sparse"))
    _convolution = cached_property(lambda self: self._import("convolution"))
    _recurrent = cached_property(lambda self: self._import("recurrent"))


class TritonBackend(_TiledBackend):
    """Our Triton kernels. A back end that replaces only some of them can derive from this."""

    device_types, _suffix = ("cuda",), ""
    _expanded = cached_property(lambda self: self._import("mla_expanded"))

    def attend_mla(
        self,
        queries: Tensor,
        up: UpProjection,
        pool: Tensor,
        layer: int,
        batch: Batch,
        scale: float,
        chosen: Tensor | None,
    ) -> Tensor:
        if chosen is not None or not self._expanded.suits(queries, up, pool, batch):
            return super().attend_mla(queries, up, pool, layer, batch, scale, chosen)
        plan = batch.shared(self._expanded.plan, self._expanded.workspace_pages(batch, pool.shape[4]))
        out = super().attend_mla(queries, up, pool, layer, plan.absorbed, scale, None)
        self._expanded.attend(queries, up, pool, layer, plan, scale, out)
        return out


class TorchBackend(_TiledBackend):
    """The torch references. They read the batch's values on the host, so they cannot run in a CUDA graph."""

    device_types, _suffix = ("cpu", "meta"), "_ref"
