"""Launches w4a16_matvec.cu and w4a16_matmul.cu, the matmuls of 4-bit weights for Hopper GPUs."""

import ctypes
import struct
from functools import cache, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from .. import invariance
from ..experts_ref import Routes, most_tiles
from ..launch import is_hopper, multiprocessors
from ..operands import Epilogue, Norm
from ..w4a16_ref import BLOCK, Coding, PackedMatrix
from .matmul import epilogue_arguments
from .nvrtc import SHARED_BYTES, TYPES, CudaKernel, KernelSpec, addresses, tensor_map

_MATVEC_ARGUMENTS, _MATMUL_ARGUMENTS = struct.Struct("6P5ifP2fP4i"), struct.Struct("6P5if2P4i24x128s")
_ALL_SHARED_BYTES = 228 << 10  # of a multiprocessor
_RESERVED_BYTES = 1024  # what each block takes beside its own
_MATVEC_TOKENS, _MATVEC_PAIRS = 4, 16  # the most that it is the faster kernel for
_MATVEC_TILES = 16  # the most for a block
_MOST_STAGES, _MOST_SPLITS = 32, 4


class Matvec(NamedTuple):
    """A block of w4a16_matvec.cu."""

    warps: int
    depth: int  # the pieces that each warp has on their way
    registers: int  # of a thread
    least_bytes: int = 0  # of shared memory

    def macros(self) -> dict[str, int]:
        return {"WARPS": self.warps, "DEPTH": self.depth, "REGISTERS": self.registers}


class Tile(NamedTuple):
    """A block of w4a16_matmul.cu."""

    tokens: int
    rows: int  # of the weight; of both halves, if it is gated
    step: int  # inputs at a time
    resident: int  # the blocks that share a multiprocessor

    def macros(self) -> dict[str, int]:
        return {name.upper(): value for name, value in self._asdict().items()} | {"MOST_SPLITS": _MOST_SPLITS}


# By whether the result is added to the residual, which is so for every second matmul of a decoder. A block of each
# fits a multiprocessor, so one fetches its weights while the other runs. Two of one kind must not fit, or the GPU
# would put them together and leave other multiprocessors idle. So one takes over half of the shared memory, and the
# other over half of the registers.
MATVECS = {False: Matvec(12, 3, 64, _ALL_SHARED_BYTES // 2), True: Matvec(16, 2, 80)}
# For a dense layer, with the microseconds of a multiprocessor that a block takes for 4,096 inputs.
TILES = {
    Tile(16, 64, 256, 3): 5.8,
    Tile(16, 128, 256, 2): 11.4,
    Tile(16, 192, 256, 1): 17.5,
    Tile(32, 64, 256, 2): 6.9,
    Tile(32, 128, 256, 2): 13.5,
    Tile(32, 192, 256, 1): 19.7,
    Tile(64, 128, 256, 1): 18.0,
    Tile(64, 192, 256, 1): 24.0,
    Tile(128, 128, 128, 1): 28.0,
    Tile(128, 192, 128, 1): 37.0,
    Tile(256, 128, 128, 1): 48.0,
}
# By the most pairs that an expert has on average.
EXPERT_TILES = {
    10: Tile(16, 128, 256, 2),
    24: Tile(32, 128, 256, 2),
    96: Tile(64, 128, 128, 2),
    1 << 30: Tile(128, 192, 128, 1),
}
CONFIGS: set[Matvec | Tile] = {*MATVECS.values(), *TILES, *EXPERT_TILES.values()}


def suits(x: Tensor, matrix: PackedMatrix) -> bool:
    sizes = matrix.codes.shape[-2], 2 * x.shape[1], *addresses(x, matrix.bias)
    return is_hopper(x.device) and x.dtype in TYPES and not any(size % 16 for size in sizes)


def choose_matvec(
    x: Tensor, matrix: PackedMatrix, epilogue: Epilogue, routes: Routes | None = None
) -> Matvec | None:
    """None if there are too many tokens or pairs, or the inputs do not fit in shared memory."""
    config, tokens, few = MATVECS[epilogue.added is not None], len(x), len(x) <= _MATVEC_TOKENS
    if routes:
        config, tokens = MATVECS[not epilogue.activation], 1
        few = routes.experts is not None and len(routes.experts) <= _MATVEC_PAIRS
    needed = _matvec_bytes(config, matrix.coding, (tokens, x.shape[1]), _MATVEC_TILES, has_norm=True)
    return config if few and needed <= SHARED_BYTES else None


@lru_cache(4096)
def choose_tile(
    tokens: int, rows: int, inputs: int, multiprocessors: int, most_splits: int = _MOST_SPLITS
) -> tuple[Tile, int]:
    """For a dense layer: the tile, and the blocks that share its inputs.

    The cost is the time of the busiest multiprocessor. Its constants are fitted to `benchmarks.format_tiles int4`.
    """

    def cost(tile: Tile, splits: int) -> float:
        blocks = cdiv(tokens, tile.tokens) * cdiv(rows, tile.rows) * splits
        if splits > 2 and blocks > 0.85 * multiprocessors * tile.resident:  # such clusters leave gaps
            return torch.inf
        rounds = cdiv(blocks, multiprocessors)
        length = tile.step * cdiv(inputs, tile.step * splits) + (256 if splits == 1 else 512)
        # A block that is meant to share its multiprocessor does not fill it alone.
        return max(rounds, 1.5 if tile.resident > 1 else 1) * length * TILES[tile]

    choices = ((tile, splits) for tile in TILES for splits in range(1, most_splits + 1))
    return min(
        (each for each in choices if each[0].tokens < 2 * max(tokens, 16)), key=lambda each: cost(*each)
    )


def matvec(
    x: Tensor,
    norm: Norm | None,
    matrix: PackedMatrix,
    out: Tensor,
    epilogue: Epilogue,
    config: Matvec,
    routes: Routes | None = None,
) -> None:
    """With `routes`, out has a row for each pair, and x one for each pair or for each token."""
    tokens, pairs = (1, len(out)) if routes else (len(x), 1)
    tiles, count = matrix.codes.shape[-2] // 16, max(1, multiprocessors(x.device) // pairs)
    blocks = min(tiles, count * cdiv(tiles, count * _MATVEC_TILES))  # for each pair
    gain, eps, offset = norm or (None, 0.0, 0.0)
    experts = (*addresses(routes.experts), routes.local.start, len(routes.local)) if routes else (0, 0, 0)
    packed = _MATVEC_ARGUMENTS.pack(
        *_product(x, matrix, out, tokens, epilogue),
        *addresses(gain),
        eps,
        offset,
        *experts,
        pairs,
        len(out) // len(x),
    )
    needed = _matvec_bytes(
        config, matrix.coding, (tokens, x.shape[1]), cdiv(tiles, blocks), has_norm=bool(norm)
    )
    _kernel(config, x, matrix).launch(
        blocks * pairs, ctypes.create_string_buffer(packed), shared_bytes=max(config.least_bytes, needed)
    )


def matmul(
    x: Tensor,
    matrix: PackedMatrix,
    out: Tensor,
    epilogue: Epilogue,
    routes: Routes | None = None,
) -> None:
    """With `routes`, out has a row for each pair, and x one for each pair or for each token."""
    rows, inputs = matrix.codes.shape[-2], x.shape[1]
    if routes:
        tile, splits = next(tile for most, tile in EXPERT_TILES.items() if len(out) <= most * routes.total), 1
        tokens, experts, x_map = len(routes.weights), len(matrix.codes), b""
    else:
        most_splits = 1 if invariance.enabled() else _MOST_SPLITS
        tile, splits = choose_tile(len(x), rows, inputs, multiprocessors(x.device), most_splits)
        tokens, experts, x_map = len(x), 1, tensor_map(x, tile.tokens)
    buffer = 2 * tile.tokens * tile.step + tile.rows * tile.step // BLOCK * _block_bytes(matrix.coding)
    buffer, room = 1024 * cdiv(buffer, 1024), _ALL_SHARED_BYTES // tile.resident - _RESERVED_BYTES - 2048
    stages = max(2, min(_MOST_STAGES, cdiv(inputs, tile.step * splits), room // buffer))
    packed = _MATMUL_ARGUMENTS.pack(
        *_product(x, matrix, out, tokens, epilogue),
        *((routes.counts.data_ptr(), routes.pairs.data_ptr()) if routes else (0, 0)),
        experts, len(out) // len(x), splits, stages, x_map,
    )  # fmt: skip
    _kernel(tile, x, matrix).launch(
        most_tiles(len(out), experts, tile.tokens) * cdiv(rows, tile.rows) * splits,
        ctypes.create_string_buffer(packed),
        shared_bytes=2048 + max(stages * buffer, 4 * tile.tokens * (tile.rows + 4)),
        cluster=splits,
    )


def kernel_spec(config: Matvec | Tile, dtype: torch.dtype, coding: Coding) -> KernelSpec:
    kind, group, zeros = coding
    macros = {
        "OPERAND": TYPES[dtype],
        "KIND": kind.upper(),
        "GROUP": group,
        "ZEROS": int(zeros),
        **config.macros(),
    }
    if isinstance(config, Matvec):
        return KernelSpec("w4a16_matvec", macros, 32 * config.warps, SHARED_BYTES)
    return KernelSpec("w4a16_matmul", macros, 128 + 2 * config.rows, SHARED_BYTES)


def _product(
    x: Tensor, matrix: PackedMatrix, out: Tensor, tokens: int, epilogue: Epilogue
) -> tuple[float, ...]:
    """The `Product` of w4a16.cuh."""
    sizes = tokens, out.shape[1], x.shape[1], 2 * matrix.codes.shape[-1] // BLOCK
    return *addresses(*matrix[1:], x, out), *sizes, *epilogue_arguments(epilogue)


def _block_bytes(coding: Coding) -> int:
    """The codes and scales of one row, for a BLOCK of inputs."""
    return BLOCK // 2 + BLOCK // coding.group * (2 + 2 * coding.zeros if coding.kind == "int4" else 1)


def _matvec_bytes(
    config: Matvec, coding: Coding, shape: tuple[int, int], tiles: int, *, has_norm: bool
) -> int:
    """The shared memory of `Block` in w4a16_matvec.cu."""
    tokens, inputs = shape
    each_warp = config.depth * 32 * _block_bytes(coding) + 4 * (8 + 16 * tokens * tiles)
    return config.warps * each_warp + (tokens + has_norm) * (512 * cdiv(inputs, 256) + 16)


def _kernel(config: Matvec | Tile, x: Tensor, matrix: PackedMatrix) -> CudaKernel:
    return _kernels(x.dtype, matrix.coding, x.device)[config]


@cache
def _kernels(dtype: torch.dtype, coding: Coding, device: torch.device) -> dict[Matvec | Tile, CudaKernel]:
    """All at once, so that no step has to wait for a compiler."""
    return {config: CudaKernel(kernel_spec(config, dtype, coding)) for config in CONFIGS}
