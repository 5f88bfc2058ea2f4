"""CUDA graphs for the steps that are too short to hide the cost of launching their kernels."""

from bisect import bisect_left
from collections.abc import Callable

import torch
from torch import Tensor

from ..kernels.operands import TILE_TOKENS
from .inputs import Shape

_DECODE_ROWS = [1, 2, 4, 8, *range(16, 257, 16), *range(288, 513, 32)]
_PROMPT_TOKENS = [16, 32, 64, 128, 192, 256, 384, 512]
_PROMPT_ROWS = 4


def graph_shapes(most_rows: int, most_tokens: int) -> list[Shape]:
    """Shapes for steps of decode rows alone, and for steps of a few short chunks alone."""
    decode = [Shape(rows, rows, rows, 0) for rows in _reaching(_DECODE_ROWS, min(most_rows, most_tokens))]
    prompts = [
        Shape(tokens, _PROMPT_ROWS, 0, tokens // TILE_TOKENS + _PROMPT_ROWS)
        for tokens in _reaching(_PROMPT_TOKENS, most_tokens)
    ]
    return decode + prompts


def padded_shape(shape: Shape, shapes: list[Shape]) -> Shape:
    """The first of `shapes` that can hold a step, or else the step's own shape."""
    if shape.singles and shape.tiles:
        return shape
    for other in shapes:
        if all(needed <= held for needed, held in zip(shape, other, strict=True)):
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
