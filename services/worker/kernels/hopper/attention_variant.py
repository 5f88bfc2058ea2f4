"""What Hopper's attention kernels are compiled for, and how each divides its shared memory."""

from typing import NamedTuple

import torch

from ..splits import Splitting
from ..tiles import TILE_TOKENS
from .nvrtc import SHARED_BYTES, TYPES, KernelSpec

# Of segments.cuh. They fix the order of attention's sums, so other values give other bits.
SEGMENT, PER_OCTAVE = 1024, 8
PARTS = 1536  # the most segments of tiles, counted once for each head, in a prefill that cuts contexts
_SPLITTING = Splitting(512, 1, 64)  # quick_decode.cu takes `few` to be 1
_BARRIER_BYTES = 256


class Variant(NamedTuple):
    """The heads and the layout of their operands. Strides count values."""

    dtype: torch.dtype  # of the queries
    fp8: bool  # whether the pool is
    heads: int
    group: int  # query heads for each KV head
    dim: int  # of queries and keys
    value_dim: int  # which quick_decode.cu does not allow to differ
    window: int
    page: int
    query_stride: int
    query_head_stride: int
    page_stride: int
    kv_head_stride: int
    out_stride: int
    sinks: bool = False
    slices: int = 1  # of a head's values, each of `value_dim` and counted in `heads` and `group`
    folds: bool = False  # whether prefill keeps to the order of segments.cuh, as decode.cu always does

    @property
    def parts(self) -> int:
        return 0 if self.window else PARTS

    @property
    def splitting(self) -> Splitting:
        return _SPLITTING._replace(window=self.window)

    @property
    def resident(self) -> int:
        """The blocks of quick_decode.cu whose registers fit a multiprocessor."""
        return 3 if self.dim <= 128 else 2

    def most_segments(self, length: int) -> int:
        """Of a row, as `segment_of` in segments.cuh counts them."""
        if self.window:
            return self.window // SEGMENT + 2
        last = (length - 1) // SEGMENT
        octave = (last // PER_OCTAVE | 1).bit_length() - 1
        return octave * PER_OCTAVE + (last >> octave) + 1

    def prefill(self) -> KernelSpec:
        # The sums of earlier segments take the place of a third stage, where they fit it.
        in_shared = self.folds and self.value_dim <= 128
        own_bytes = 4 * TILE_TOKENS * self.value_dim * in_shared
        return self._spec(
            "prefill", TILE_TOKENS, 1, 3, own_bytes, partials=self.parts, folds_in_shared=in_shared
        )

    def decode(self, rows: int) -> KernelSpec:
        queries = 16 * -(-self.group // self.slices // 16)
        return self._replace(folds=False)._spec("decode", queries, 2 + self.fp8, 5, 8 * rows, rows=rows)

    def quick_decode(self, rows: int) -> KernelSpec:
        macros = self._macros(
            rows=rows,
            size=self.splitting.size,
            most=self.splitting.most,
            capacity=self.splitting.capacity,
            resident=self.resident,
            converts_queries=self.fp8 and self.dtype is torch.bfloat16,
        )
        return KernelSpec("quick_decode", macros, 128, 16 * min(self.group, 8) * (self.dim + 2))

    def _spec(
        self, name: str, queries: int, query_stages: int, most_stages: int, own_bytes: int, **more: int
    ) -> KernelSpec:
        """For a kernel that includes attention.cuh."""
        # A head of 256 leaves registers for fewer scores, and one of 512 leaves shared memory for fewer keys.
        keys = (128 if self.value_dim <= 128 else 64) // self.slices
        stage_bytes = keys * (self.dim * (1 if self.fp8 else 2) + 2 * self.value_dim)
        other_bytes = 2 * self.dim * queries * query_stages + _BARRIER_BYTES + own_bytes
        stages = min(most_stages, (SHARED_BYTES - other_bytes) // stage_bytes)
        macros = self._macros(
            decode=name == "decode", segment=SEGMENT, per_octave=PER_OCTAVE,
            queries=queries, query_stages=query_stages, keys=keys, stages=stages, **more,
        )  # fmt: skip
        return KernelSpec(name, macros, 384, other_bytes + stages * stage_bytes)

    def _macros(self, **more: int) -> dict[str, object]:
        numbers = dict(zip(self._fields[1:], self[1:], strict=True)) | more
        return {name.upper(): int(value) for name, value in numbers.items()} | {
            "RESULT": TYPES[self.dtype],
            "OPERAND": "f16" if self.fp8 else TYPES[self.dtype],  # FP8 converts to it in one instruction
        }
