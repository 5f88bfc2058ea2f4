"""What each layer caches, and where in a page of the KV pool that lies.

A block adds a spec while it loads. Once all have, `KVLayout.arrange` lays the specs out, and from then on each
spec's `view` shows its part of every page. A view is strided: take the page stride from the tensor.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor

from kvbaton.errors import StartupError

from ..kernels.operands import Batch, StateRows
from .allocator import pages_for
from .host_pool import HostPool, Stack
from .pool import PageFormat, PagePool
from .reshard import FULL, STATE, WINDOW, ShardSlice
from .spec import FULL_GROUP, KVCacheSpec

_ALIGN = 128  # bytes
_STATE_PAGES = 16  # about as many to a request, where no attention layer sets the size of a page


@dataclass(eq=False)
class LayerSpec:
    """Something that a layer keeps in the pool, and its position in a page."""

    kv_layout: "KVLayout"
    name: str  # the same on every rank that holds a part of it
    unit: tuple[int, ...]  # the shape of the smallest part, which never spans two pages
    dtype: torch.dtype
    first_head: int = 0  # the first of the whole model's heads that this rank holds
    group: int = FULL_GROUP
    offset: int = 0  # of the view within a page, in bytes
    shape: tuple[int, ...] = ()  # of the view within a page

    @property
    def unit_bytes(self) -> int:
        return math.prod(self.unit) * self.dtype.itemsize

    @property
    def view(self) -> Tensor:
        """[page, *shape]. Ask again in every step: a view that is kept would hold a released pool."""
        return _view(None, self.kv_layout, self.dtype, self.shape, self.offset)

    def slices(self) -> Iterator[ShardSlice]:
        yield ShardSlice(
            FULL,
            self.name,
            self.first_head * self.unit_bytes // self.unit[0],
            self.unit_bytes,
            0,
            self.offset,
        )


@dataclass(eq=False)
class KV(LayerSpec):
    """A layer's KV. `view` is [page, kv head, layer, plane, token, dim], and this spec is one `layer` of it."""

    window: int = 0
    layer: int = 0
    keeps_all: bool = False  # whether tokens that have left its window stay, in the pages of full attention
    scales: tuple[float, float] = 1.0, 1.0  # of its keys and its values

    def operands(self, batch: Batch) -> tuple[Tensor, int, Batch]:
        """The `pool, layer, batch` that the rope and attention kernels take."""
        if host := self.kv_layout.host:
            host.await_layer(self.layer)
        return (
            batch.shared(_view, self.kv_layout, self.dtype, self.shape, self.offset),
            self.layer,
            batch.in_group(self.group),
        )

    def slices(self) -> Iterator[ShardSlice]:
        kind, page = (WINDOW, self.group - 1) if self.group else (FULL, 0)
        size = self.unit_bytes // self.unit[0]
        for head in range(self.unit[0]):
            offset = self.offset + (head * self.shape[1] + self.layer) * size
            yield ShardSlice(kind, self.name, (self.first_head + head) * size, size, page, offset)


@dataclass(eq=False)
class RecurrentState(LayerSpec):
    """A Mamba or linear attention state. `view` is [page, rows of a page, *unit]."""

    rows: int = 0
    first: int = 0
    runs: dict[int, tuple[range, ...]] = field(default_factory=dict)  # as in `KVLayout.state`

    def operands(self, batch: Batch) -> StateRows:
        return StateRows(self.view, batch.tables[self.group], self.first, self.rows)

    def slices(self) -> Iterator[ShardSlice]:
        size, used = self.dtype.itemsize, self.shape[0] * self.unit_bytes
        for first, runs in self.runs.items():
            at = self.first * self.unit_bytes + first * size
            for run in runs:
                start, stop = run.start * size, run.stop * size
                while start < stop:
                    page, offset = divmod(at, used)
                    length = min(stop - start, used - offset)
                    yield ShardSlice(STATE, self.name, start, length, page, offset)
                    start, at = start + length, at + length


C = TypeVar("C", bound=LayerSpec)


class KVLayout:
    """Collects the layers' specs, and packs them into pages of one size."""

    kv_spec: KVCacheSpec  # this and `format` are set by `arrange`
    format: PageFormat
    pool: PagePool  # set by the runner, as is the next
    host: HostPool | None = None

    def __init__(self, page_size: int, dtype: torch.dtype, kv_dtype: torch.dtype | None = None) -> None:
        if page_size.bit_count() != 1:
            raise StartupError(f"--page-size must be a power of two, not {page_size}")
        self.page_size, self.dtype, self.kv_dtype = page_size, dtype, kv_dtype or dtype
        self.kvs: list[KV] = []
        self.extras: list[LayerSpec] = []
        self.states: list[RecurrentState] = []
        self.notes: set[str] = set()  # what else two workers must agree on to share pages

    def kv(self, name: str, heads: range, dim: int, *, window: int = 0, planes: int = 2) -> KV:
        """Add a cache for each token: keys and values, or with one plane MLA's latent."""
        self.kvs.append(
            KV(
                self,
                name,
                (len(heads), planes, self.page_size, dim),
                self.kv_dtype,
                heads.start,
                window=window,
            )
        )
        return self.kvs[-1]

    def per_page(self, name: str, heads: range, *rest: int) -> LayerSpec:
        """Add [heads, *rest] to each full-attention page. It may depend only on the tokens up to the page's end."""
        shape = len(heads), *rest
        self.extras.append(
            LayerSpec(self, f"{name} of the page", shape, self.dtype, heads.start, shape=shape)
        )
        return self.extras[-1]

    def state(self, name: str, rows: int, width: int, runs: dict[int, tuple[range, ...]]) -> RecurrentState:
        """Add a state for each request, [rows, width] of float32. Keep a row small: a page is at least as large.

        runs: from an element's offset on this rank to the ranges of the unsharded state that lie there, in order.
        """
        self.states.append(RecurrentState(self, name, (width,), torch.float32, rows=rows, runs=runs))
        return self.states[-1]

    @property
    def kind(self) -> str:
        """The value of `--cache` that describes these layers."""
        latent = any(kv.unit[1] == 1 for kv in self.kvs)
        kinds = {"recurrent": self.states, "sparse": self.extras, "latent": latent}
        kinds["window"] = any(kv.window for kv in self.kvs)
        return next((kind for kind, present in kinds.items() if present), "full")

    @property
    def stack(self) -> Stack | None:
        """If every page holds like layers and nothing else. Such pages can be loaded a few layers at a time."""
        if self.kv_spec.is_hybrid or sum(kv.unit_bytes for kv in self.kvs) != self.format.nbytes:
            return None
        return Stack(self.kvs[0].unit[0], len(self.kvs)) if len(list(_alike(self.kvs))) == 1 else None

    def slices(self) -> list[ShardSlice]:
        return [each for spec in (*self.kvs, *self.extras, *self.states) for each in spec.slices()]

    def arrange(self, *, keeps_all: bool = False, whole: KVCacheSpec | None = None) -> None:
        """Assign offsets and KV cache groups. One of several ranks takes the smallest pages that fit `whole`."""
        sliding = [kv for kv in self.kvs if kv.window and not (keeps_all or kv.keeps_all)]
        full = [kv for kv in self.kvs if kv not in sliding]
        used = 0
        for group in _alike(full):
            _stack(group, len(group), FULL_GROUP, used)
            used += _aligned(len(group) * group[0].unit_bytes)
        for extra in self.extras:
            extra.offset = used
            used += _aligned(extra.unit_bytes)
        of_window = sum(kv.unit_bytes for kv in sliding)
        of_states = sum(state.rows * state.unit_bytes for state in self.states)
        least = _aligned(max([used, 1, *(spec.unit_bytes for spec in (*sliding, *self.states))]))
        if whole:

            def fits(size: int) -> bool:
                kv_groups, state_pages = _arrange_window(sliding, size), self._arrange_states(size, 0)
                return kv_groups <= whole.window_groups and state_pages <= whole.state_pages

            sizes = range(least, least + of_window + of_states + 2 * _ALIGN, _ALIGN)
            page_bytes = sizes[bisect_left(sizes, True, key=fits)]
        else:
            page_bytes = max(least, _aligned(used or of_window or of_states // _STATE_PAGES))
        kv_groups, window = (
            _arrange_window(sliding, page_bytes),
            max((kv.window for kv in sliding), default=0),
        )
        state_pages = self._arrange_states(page_bytes, whole.state_group if whole else 1 + kv_groups)
        self.kv_spec = whole or KVCacheSpec(self.page_size, bool(used), window, kv_groups, state_pages)
        self.format = PageFormat(self.page_size, page_bytes, self.kv_dtype, self._describe())

    def _arrange_states(self, page_bytes: int, kv_group: int) -> int:
        pages = 0
        for group in _alike(self.states):
            fit = page_bytes // group[0].unit_bytes
            row = pages * fit
            for state in group:
                state.group, state.shape, state.first = kv_group, (fit, *state.unit), row
                row += state.rows
            pages = pages_for(row, fit)
        return pages

    def _describe(self) -> str:
        """A text for the fingerprint, which differs whenever two layouts of one model do."""
        kinds = [f"window {kv.window}" if kv.group else "full" for kv in self.kvs]
        kinds += ["extra"] * len(self.extras) + [f"state {state.rows} x" for state in self.states]
        specs = [
            f"{kind} {list(spec.unit)} {str(spec.dtype).removeprefix('torch.')}"
            for kind, spec in zip(kinds, (*self.kvs, *self.extras, *self.states), strict=True)
        ]
        counted = [f"{specs.count(spec)} of {spec}" for spec in dict.fromkeys(specs)]
        return "; ".join(counted + sorted(self.notes))


def _view(
    _: Batch | None, kv_layout: KVLayout, dtype: torch.dtype, shape: tuple[int, ...], offset: int
) -> Tensor:
    pages = kv_layout.pool.tensor.view(dtype)
    strides = [math.prod(shape[at + 1 :]) for at in range(len(shape))]
    return pages.as_strided((len(pages), *shape), (pages.stride(0), *strides), offset // dtype.itemsize)


def _arrange_window(sliding: list[KV], page_bytes: int) -> int:
    kv_groups = 0
    for group in _alike(sliding):
        fit = min(page_bytes // group[0].unit_bytes, len(group))
        for at in range(0, len(group), fit):
            kv_groups += 1
            _stack(group[at : at + fit], fit, kv_groups, 0)
    return kv_groups


def _alike(specs: list[C]) -> Iterable[list[C]]:
    groups: dict[tuple[tuple[int, ...], torch.dtype], list[C]] = {}
    for spec in specs:
        groups.setdefault((spec.unit, spec.dtype), []).append(spec)
    return groups.values()


def _stack(group: list[KV], layers: int, kv_group: int, offset: int) -> None:
    for layer, kv in enumerate(group):
        kv.group, kv.offset, kv.layer, kv.shape = kv_group, offset, layer, (kv.unit[0], layers, *kv.unit[1:])


def _aligned(size: int) -> int:
    return size + -size % _ALIGN
