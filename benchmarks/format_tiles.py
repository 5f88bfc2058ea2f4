"""Times every tile of the Hopper matmul for 4-bit or block-scaled FP8 weights, beside the one that is chosen.

python -m benchmarks.format_tiles fp8
"""

import argparse
from collections.abc import Callable
from itertools import product
from unittest.mock import patch

import torch
from torch import Tensor

from kvbaton.worker.kernels.fp8 import quantize
from kvbaton.worker.kernels.fp8_ref import FP8
from kvbaton.worker.kernels.hopper import fp8, w4a16
from kvbaton.worker.kernels.launch import multiprocessors
from kvbaton.worker.kernels.operands import PLAIN, Matrix
from kvbaton.worker.kernels.w4a16_ref import Coding, PackedMatrix

MATRICES = (6144, 4096), (4096, 4096), (24576, 4096), (4096, 12288), (5120, 2048), (2048, 4096), (28672, 4096)
TOKENS = 16, 32, 64, 128, 192, 256, 512, 1024, 4096


def microseconds(copies: int, multiply: Callable[[int], object]) -> float:
    """Of one product, in a CUDA graph. The copies of the weight take turns, so none is in the L2 cache."""
    graph, (start, end) = torch.cuda.CUDAGraph(), (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        multiply(0)
        graph.capture_begin()
        for copy in range(copies):
            multiply(copy)
        graph.capture_end()
        graph.replay()
        start.record()
        graph.replay()
        end.record()
    end.synchronize()
    return 1000 * start.elapsed_time(end) / copies


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def _plausible(tile_tokens: int, tokens: int) -> bool:
    return min(tokens, 256) <= 4 * tile_tokens < 8 * tokens


def time_int4(copies: int, rows: int, inputs: int, tokens: int) -> tuple[object, dict[object, float]]:
    codes = torch.randint(256, (copies, rows, inputs // 2), dtype=torch.uint8, device="cuda")
    scales, x, out = _random(copies, rows, inputs // 64).abs(), _random(tokens, inputs), _random(tokens, rows)

    def multiply(copy: int) -> None:
        w4a16.matmul(x, PackedMatrix(Coding("int4", 128, True), codes[copy], scales[copy]), out, PLAIN)

    times: dict[object, float] = {}
    for tile, splits in product(w4a16.TILES, range(1, 5 if tokens < 1024 else 2)):
        if _plausible(tile.tokens, tokens):
            with patch.object(w4a16, "choose_tile", return_value=(tile, splits)):
                times[tile, splits] = microseconds(copies, multiply)
    return w4a16.choose_tile(tokens, rows, inputs, multiprocessors(x.device)), times


def time_fp8(copies: int, rows: int, inputs: int, tokens: int) -> tuple[object, dict[object, float]]:
    """cuBLAS has this format too, with a scale for every 128 inputs of a token."""
    weights, out = (100 * _random(copies, rows, inputs)).clamp(-448, 448).to(FP8), _random(tokens, rows)
    scales = torch.rand(copies, rows, inputs // 128, device="cuda")
    x, token_scales = quantize(_random(tokens, inputs), None)

    def ours(tile: fp8.Tile) -> Callable[[int], None]:
        return lambda copy: fp8.matmul(
            x, token_scales, Matrix(weights[copy], None, scales[copy]), out, PLAIN, tile
        )

    times: dict[object, float] = {
        tile: microseconds(copies, ours(tile)) for tile in fp8.TILES if _plausible(tile.tokens, tokens)
    }
    of_x, of_blocks = torch.rand(inputs // 128, tokens, device="cuda").T, scales[0, ::128].contiguous().T
    times["cuBLAS"] = microseconds(
        copies, lambda copy: torch._scaled_mm(x, weights[copy].T, of_x, of_blocks, out_dtype=out.dtype)
    )
    return fp8.choose_tile(tokens, rows, multiprocessors(x.device)), times


FORMATS = {"int4": time_int4, "fp8": time_fp8}


def report(weights: str) -> None:
    print(f"{weights} on {torch.cuda.get_device_name()}")
    for (rows, inputs), tokens in product(MATRICES, TOKENS):
        chosen, times = FORMATS[weights]((1 << 28) // (rows * inputs) + 2, rows, inputs, tokens)
        library = f", cuBLAS {times.pop('cuBLAS'):6.1f} us" if "cuBLAS" in times else ""
        best = min(times, key=times.__getitem__)
        print(
            f"{tokens:5} x [{rows:5}, {inputs:5}]: chosen {times.get(chosen, torch.nan):6.1f} us{library}, "
            f"best {times[best]:6.1f} us with {best}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("format", choices=FORMATS)
    report(parser.parse_args().format)
