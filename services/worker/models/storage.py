"""What layers keep in the pool, and where in its pages that lies.

A block claims room while it loads. Once all have, `Storage.arrange` places the claims, and from then on
each claim's `view` shows its part of every page. A view is strided: take the page stride from the tensor.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from ..cache.footprint import FULL_LANE, Footprint
from ..cache.pages import pages_for
from ..cache.pool import PageFormat, PagePool
from ..kernels.operands import Batch, StateRows

_ALIGN = 128  # bytes
_STATE_PAGES = 16  # about as many to a request, where no attention layer sets the size of a page


@dataclass(eq=False)
class Claim:
    storage: "Storage"
    unit: tuple[int, ...]  # the shape of what is never divided between pages
    dtype: torch.dtype
    lane: int = FULL_LANE
    offset: int = 0  # of the view within a page, in bytes
    shape: tuple[int, ...] = ()  # of the view within a page

    @property
    def unit_bytes(self) -> int:
        return math.prod(self.unit) * self.dtype.itemsize

    @property
    def view(self) -> Tensor:
        """[page, *shape]. Ask again in every step: a view that is kept would hold a released pool."""
        pages = self.storage.pool.tensor.view(self.dtype)
        strides = [math.prod(self.shape[at + 1 :]) for at in range(len(self.shape))]
        return pages.as_strided(
            (len(pages), *self.shape), (pages.stride(0), *strides), self.offset // self.dtype.itemsize
        )


@dataclass(eq=False)
class KV(Claim):
    """`view` is [page, kv head, layer, plane, token, dim], and this claim is one `layer` of it."""

    window: int = 0
    layer: int = 0

    def place(self, batch: Batch) -> tuple[Tensor, int, Batch]:
        """The `pool, layer, batch` that the rope and attention kernels take."""
        return self.view, self.layer, batch.in_lane(self.lane)


@dataclass(eq=False)
class State(Claim):
    """`view` is [page, rows of a page, *unit]."""

    rows: int = 0
    first: int = 0

    def place(self, batch: Batch) -> StateRows:
        return StateRows(self.view, batch.tables[self.lane], self.first, self.rows)


C = TypeVar("C", bound=Claim)


class Storage:
    footprint: Footprint  # these two after `arrange`
    format: PageFormat
    pool: PagePool  # set by the runner

    def __init__(self, page_size: int, dtype: torch.dtype) -> None:
        self.page_size, self.dtype = page_size, dtype
        self.kvs: list[KV] = []
        self.extras: list[Claim] = []
        self.states: list[State] = []
        self.notes: set[str] = set()  # what else two workers must agree on to share pages

    def kv(self, heads: int, dim: int, *, window: int = 0, planes: int = 2) -> KV:
        """Room for each token: keys and values, or with one plane a latent."""
        self.kvs.append(KV(self, (heads, planes, self.page_size, dim), self.dtype, window=window))
        return self.kvs[-1]

    def per_page(self, *shape: int, dtype: torch.dtype | None = None) -> Claim:
        """Room in each page of the full lane. It must depend only on the tokens up to that page's end."""
        self.extras.append(Claim(self, shape, dtype or self.dtype, shape=shape))
        return self.extras[-1]

    def state(self, rows: int, *unit: int, dtype: torch.dtype | None = None) -> State:
        """Room for each request, [rows, *unit]. Keep a row small: a page is at least as large."""
        self.states.append(State(self, unit, dtype or self.dtype, rows=rows))
        return self.states[-1]

    @property
    def kind(self) -> str:
        """What sets these layers apart from those that keep keys and values for every token."""
        latent = any(kv.unit[1] == 1 for kv in self.kvs)
        kinds = {"recurrent": self.states, "sparse": self.extras, "latent": latent}
        kinds["window"] = any(kv.window for kv in self.kvs)
        return next((kind for kind, present in kinds.items() if present), "full")

    def arrange(self, *, keeps_all: bool = False) -> None:
        sliding = [kv for kv in self.kvs if kv.window and not keeps_all]
        full = [kv for kv in self.kvs if kv not in sliding]
        used = 0
        for group in _alike(full):
            _stack(group, len(group), FULL_LANE, used)
            used += _aligned(len(group) * group[0].unit_bytes)
        for extra in self.extras:
            extra.offset = used
            used += _aligned(extra.unit_bytes)
        wanted = used or sum(kv.unit_bytes for kv in sliding)
        wanted = wanted or sum(state.rows * state.unit_bytes for state in self.states) // _STATE_PAGES
        page_bytes = _aligned(max([wanted, 1, *(claim.unit_bytes for claim in (*sliding, *self.states))]))
        lanes = 0
        for group in _alike(sliding):
            fit = min(page_bytes // group[0].unit_bytes, len(group))
            for at in range(0, len(group), fit):
                lanes += 1
                _stack(group[at : at + fit], fit, lanes, 0)
        window = max((kv.window for kv in sliding), default=0)
        state_pages = self._arrange_states(page_bytes, 1 + lanes)
        self.footprint = Footprint(self.page_size, bool(used), window, lanes, state_pages)
        self.format = PageFormat(self.page_size, page_bytes, self.dtype, self._describe())

    def _arrange_states(self, page_bytes: int, lane: int) -> int:
        pages = 0
        for group in _alike(self.states):
            fit = page_bytes // group[0].unit_bytes
            row = pages * fit
            for state in group:
                state.lane, state.shape, state.first = lane, (fit, *state.unit), row
                row += state.rows
            pages = pages_for(row, fit)
        return pages

    def _describe(self) -> str:
        """Equal only for equal arrangements, of models with the same config."""
        kinds = [f"window {kv.window}" if kv.lane else "full" for kv in self.kvs]
        kinds += ["extra"] * len(self.extras) + [f"state {state.rows} x" for state in self.states]
        claims = [
            f"{kind} {list(claim.unit)} {str(claim.dtype).removeprefix('torch.')}"
            for kind, claim in zip(kinds, (*self.kvs, *self.extras, *self.states), strict=True)
        ]
        counted = [f"{claims.count(claim)} of {claim}" for claim in dict.fromkeys(claims)]
        return "; ".join(counted + sorted(self.notes))


def _alike(claims: list[C]) -> Iterable[list[C]]:
    groups: dict[tuple[tuple[int, ...], torch.dtype], list[C]] = {}
    for claim in claims:
        groups.setdefault((claim.unit, claim.dtype), []).append(claim)
    return groups.values()


def _stack(group: list[KV], layers: int, lane: int, offset: int) -> None:
    for layer, kv in enumerate(group):
        kv.lane, kv.offset, kv.layer, kv.shape = lane, offset, layer, (kv.unit[0], layers, *kv.unit[1:])


def _aligned(size: int) -> int:
    return size + -size % _ALIGN
