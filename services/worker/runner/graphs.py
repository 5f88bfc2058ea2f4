"""CUDA graphs for the steps that are too short to hide the cost of launching their kernels."""

from bisect import bisect_left
from collections.abc import Callable

import torch
from torch import Tensor

from ..kernels.operands import TILE_TOKENS
from .inputs import Shape

_DECODE_ROWS = [1, 2, 4, 8, *range(16, 257, 16), *range(288, 513, 32)]
_MIXED_TOKENS = [16, 32, 64, 128, 192, 256, 320, 384, 512, 640, 768, 896, 1024]
_MIXED_SINGLES = [0, 32, 256]
_MIXED_CHUNKS = 8


def graph_shapes(most_rows: int, most_tokens: int) -> list[Shape]:
    """Shapes for decode rows alone, then for a few short chunks beside them; the cheapest first."""
    most_rows = min(most_rows, most_tokens)
    decode = [Shape(rows, rows, rows, 0) for rows in _reaching(_DECODE_ROWS, most_rows)]
    mixed = [
        Shape(tokens, singles + _MIXED_CHUNKS, singles, tokens // TILE_TOKENS + _MIXED_CHUNKS)
        for tokens in _reaching(_MIXED_TOKENS, most_tokens)
        for singles in sorted({min(size, tokens) for size in _reaching(_MIXED_SINGLES, most_rows - 1)})
    ]
    return decode + mixed


def padded_shape(shape: Shape, shapes: list[Shape]) -> Shape:
    """The first of `shapes` that can hold a step, or else the step's own shape."""
    tokens, rows, singles, tiles = shape
    for other in shapes:
        if (
            tokens <= other.tokens
            and rows <= other.rows
            and singles <= other.singles
            and tiles <= other.tiles
        ):
            return other
    return shape


def _reaching(sizes: list[int], most: int) -> list[int]:
    return sizes[: bisect_left(sizes, most) + 1]


class Graphs:
    def __init__(self) -> None:
        self.shapes: list[Shape] = []
        self._graphs: dict[Shape, tuple[torch.cuda.CUDAGraph, Tensor]] = {}

    def capture(
        self, shapes: list[Shape], pad: Callable[[Shape], None], run: Callable[[Shape], Tensor]
    ) -> None:
        """`pad` fills a shape's inputs with padding; `run` is what its graph does."""
        memory, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for shape in sorted(shapes, reverse=True):  # the smaller ones reuse the largest's memory
                pad(shape)
                run(shape)  # nothing may be compiled or loaded during a capture
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(memory, capture_error_mode="thread_local")
                out = run(shape)
                graph.capture_end()
                graph.replay()  # the first replay uploads the graph
                self._graphs[shape] = graph, out
        torch.cuda.synchronize()
        self.shapes = shapes

    def replay(self, shape: Shape) -> Tensor | None:
        """The output, valid until the next replay of any shape; None if this shape has no graph."""
        if shape not in self._graphs:
            return None
        graph, out = self._graphs[shape]
        graph.replay()
        return out
