"""CUDA graphs for the steps that are too short to hide the cost of launching their kernels."""

import gc
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from ..kernels.operands import BatchShape

_DECODE_ROWS = [1, 2, 4, 8, *range(16, 257, 16), *range(288, 513, 32)]
_MIXED_TOKENS = [16, 32, 64, 128, 192, 256, 320, 384, 512, 640, 768, 896, 1024]
_MIXED_DECODES = [0, 32, 256]
_MIXED_PREFILLS = 8
_TOKENS_PER_EXTRA_PREFILL = 128  # in a larger graph, more prefill rows may stand in for decode rows
MOST_PADDED_TOKENS = _MIXED_TOKENS[-1]


def graph_shapes(most_rows: int, most_tokens: int) -> list[BatchShape]:
    """Shapes for decode rows alone, then for a few short prefill rows beside them; the cheapest first."""
    most_rows = min(most_rows, most_tokens)
    decode = [BatchShape(rows, rows, rows, 0) for rows in _reaching(_DECODE_ROWS, most_rows)]
    mixed = []
    for tokens in _reaching(_MIXED_TOKENS, most_tokens):
        for decodes in sorted({min(size, tokens) for size in _reaching(_MIXED_DECODES, most_rows - 1)}):
            rows = decodes + _MIXED_PREFILLS
            prefills = min(rows, _MIXED_PREFILLS + tokens // _TOKENS_PER_EXTRA_PREFILL)
            mixed.append(BatchShape(tokens, rows, decodes, prefills))
    return decode + mixed


def padded_shape(shape: BatchShape, shapes: list[BatchShape]) -> BatchShape:
    """The first of `shapes` that can hold a step, or else the step's own shape."""
    tokens, rows, decodes, prefills = shape
    for other in shapes:
        if (
            tokens <= other.tokens
            and rows <= other.rows
            and decodes <= other.decodes
            and prefills <= other.prefills
        ):
            return other
    return shape


def _reaching(sizes: list[int], most: int) -> list[int]:
    return sizes[: bisect_left(sizes, most) + 1]


@contextmanager
def _no_collection() -> Iterator[None]:
    """Freeing a graph or a handle in the middle of a capture would spoil it."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


class CudaGraphs:
    """One graph for each shape, and perhaps a second for a variant, such as the step that applies LoRA adapters."""

    def __init__(self, stream: torch.cuda.Stream | None = None) -> None:
        self.shapes: list[BatchShape] = []
        self._graphs: dict[tuple[BatchShape, bool], tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._stream = stream  # to capture on; kept, because cuBLAS holds a workspace for each

    def capture(
        self,
        shapes: list[BatchShape],
        with_variant: bool,
        pad: Callable[[BatchShape], None],
        run: Callable[[BatchShape, bool], Tensor],
    ) -> None:
        """`pad` fills a shape's inputs with padding; `run` is what its graph does."""
        memory, self._stream = torch.cuda.graph_pool_handle(), self._stream or torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream), _no_collection():
            for shape in sorted(shapes, reverse=True):  # the smaller ones reuse the largest's memory
                pad(shape)
                for variant in (True, False) if with_variant else (False,):
                    run(shape, variant)  # nothing may be compiled or loaded during a capture
                    graph = torch.cuda.CUDAGraph()
                    graph.capture_begin(memory, capture_error_mode="thread_local")
                    try:
                        out = run(shape, variant)
                    except BaseException:
                        with suppress(RuntimeError):  # or the stream would stay in capture for good
                            graph.capture_end()
                        raise
                    graph.capture_end()
                    graph.replay()  # the first replay uploads the graph
                    self._graphs[shape, variant] = graph, out
        torch.cuda.synchronize()
        self.shapes = shapes

    def drop(self) -> None:
        self.shapes, self._graphs = [], {}

    def replay(self, shape: BatchShape, variant: bool) -> Tensor | None:
        """The output, valid until the next replay of any shape; None if this shape has no graph."""
        if (shape, variant) not in self._graphs:
            return None
        graph, out = self._graphs[shape, variant]
        graph.replay()
        return out
