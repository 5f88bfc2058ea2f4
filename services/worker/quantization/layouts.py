"""How the tools that make 4-bit checkpoints store a weight. Each layout is read into the same plain form."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from kvbaton.errors import StartupError

from .base import check_shape

_FLOATS = torch.float16, torch.bfloat16, torch.float32
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of its eight outputs lies


class Quantized(NamedTuple):
    """A 4-bit weight, unpacked. kernels/w4a16_ref.py says what its numbers mean."""

    codes: Tensor  # [..., outputs, inputs], uint8
    scales: Tensor  # [..., outputs, groups]
    zeros: Tensor | None = None  # as the scales
    row_scales: Tensor | None = None  # [..., outputs, 1], float32
    groups: Tensor | None = None  # [inputs]: the group of each, if the checkpoint lists them


class StoredWeight:
    """The tensors that a checkpoint has for one weight, by how their names end."""

    def __init__(
        self, stored: Mapping[str, Tensor], stem: str, device: torch.device, group_size: int
    ) -> None:
        self._stored, self._stem, self._device, self._group_size = stored, stem, device, group_size

    def __contains__(self, end: str) -> bool:
        return self._stem + end in self._stored

    def __getitem__(self, end: str) -> Tensor:
        if end not in self:
            raise StartupError(f"the weights lack {self._stem}{end}, which their quantization needs")
        return self._stored[self._stem + end]

    def read(self, end: str, shape: tuple[int, ...], *dtypes: torch.dtype) -> Tensor:
        """On the device."""
        tensor = self[end]
        if tensor.dtype not in dtypes:
            raise StartupError(
                f"weight {self._stem}{end} is {tensor.dtype}, but the config implies {dtypes[0]}"
            )
        if shape or tensor.numel() != 1:  # a lone number may have any shape
            check_shape(self._stem + end, tensor.shape, shape)
        return tensor.to(self._device).reshape(shape)

    def group_count(self, inputs: int) -> int:
        return -(-inputs // (self._group_size or inputs))


class Layout(NamedTuple):
    """The names of a weight's tensors, and how they are read."""

    ends: tuple[str, ...]  # of the names, that of the codes first
    shape: Callable[[StoredWeight], tuple[int, ...]]  # of the weight
    read: Callable[..., Quantized]  # takes a `StoredWeight`, and then the sizes of that shape
    replaced: str = ".weight"  # the end of the weight's name, which those take the place of
    groups: str = ""  # the end of the name of `Quantized.groups`
    fused: "Layout | None" = None  # for all experts in one tensor, whose name does not end in `replaced`


def _nibbles(packed: Tensor) -> Tensor:
    """Along the last dimension, from the lowest bits up."""
    packed = packed.contiguous().view(-1).view(torch.uint8).view(*packed.shape[:-1], -1)
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def _awq(stored: StoredWeight, outputs: int, inputs: int) -> Quantized:
    def unpacked(end: str, rows: int) -> Tensor:
        words = _nibbles(stored.read(end, (rows, outputs // 8), torch.int32)).unflatten(1, (-1, 8))
        return words[..., _AWQ_NIBBLES].flatten(1).T

    groups = stored.group_count(inputs)
    scales = stored.read(".scales", (groups, outputs), *_FLOATS).T
    return Quantized(unpacked(".qweight", inputs), scales, unpacked(".qzeros", groups))


def _gptq(zeros_offset: int) -> Layout:
    """Version 1 stores each word of zeros less 0x11111111, so a zero of 0 borrows from its neighbour."""

    def shape(stored: StoredWeight) -> tuple[int, ...]:
        words, outputs = stored[".qweight"].shape
        return outputs, len(stored[".g_idx"]) if ".g_idx" in stored else 8 * words

    def read(stored: StoredWeight, outputs: int, inputs: int) -> Quantized:
        groups = stored.group_count(inputs)
        codes = _nibbles(stored.read(".qweight", (-(-inputs // 8), outputs), torch.int32).T)
        scales = stored.read(".scales", (groups, outputs), *_FLOATS)
        zeros = _nibbles(stored.read(".qzeros", (groups, -(-outputs // 8)), torch.int32) + zeros_offset)
        return Quantized(codes[:, :inputs], scales.T, zeros[:, :outputs].T)

    return Layout((".qweight", ".qzeros", ".scales", ".g_idx"), shape, read, groups=".g_idx")


def _compressed_int4(stored: StoredWeight, outputs: int, inputs: int) -> Quantized:
    """Its numbers and zero points run from -8 to 7, and both are stored plus 8."""
    groups, zeros = stored.group_count(inputs), None
    codes = _nibbles(stored.read(".weight_packed", (outputs, -(-inputs // 8)), torch.int32))
    if ".weight_zero_point" in stored:
        packed = stored.read(".weight_zero_point", (-(-outputs // 8), groups), torch.int32)
        zeros = _nibbles(packed.T)[:, :outputs].T
    return Quantized(codes[:, :inputs], stored.read(".weight_scale", (outputs, groups), *_FLOATS), zeros)


def _fused_int4_shape(stored: StoredWeight) -> tuple[int, ...]:
    *outputs, words = stored["_packed"].shape
    return *outputs, 8 * words


def _fused_int4(stored: StoredWeight, *shape: int) -> Quantized:
    """Symmetric compressed-tensors experts, as [experts, outputs, inputs]."""
    *outputs, inputs = shape
    codes = _nibbles(stored.read("_packed", (*outputs, inputs // 8), torch.int32))
    return Quantized(codes, stored.read("_scale", (*outputs, stored.group_count(inputs)), *_FLOATS))


def _fp4(
    codes: str, scale_dtype: torch.dtype, factor: Callable[[StoredWeight], Tensor] | None, *others: str
) -> Layout:
    """Two codes in a byte, a byte for each group's scale, and perhaps a factor for the whole weight."""

    def shape(stored: StoredWeight) -> tuple[int, ...]:
        outputs, pairs = stored[codes].shape
        return outputs, 2 * pairs

    def read(stored: StoredWeight, outputs: int, inputs: int) -> Quantized:
        values = _nibbles(stored.read(codes, (outputs, inputs // 2), torch.uint8))
        scales = stored.read(".weight_scale", (outputs, stored.group_count(inputs)), scale_dtype)
        return Quantized(
            values, scales.view(torch.uint8), None, factor(stored).expand(outputs, 1) if factor else None
        )

    return Layout((codes, ".weight_scale", *others), shape, read, groups=".weight_g_idx")


def _blocks_shape(stored: StoredWeight) -> tuple[int, ...]:
    *outputs, groups, _ = stored["_blocks"].shape
    return *outputs, 32 * groups


def _blocks(stored: StoredWeight, *shape: int) -> Quantized:
    """gpt-oss's experts, as [experts, outputs, inputs]."""
    groups = *shape[:-1], shape[-1] // 32
    codes = _nibbles(stored.read("_blocks", (*groups, 16), torch.uint8)).flatten(-2)
    return Quantized(codes, stored.read("_scales", groups, torch.uint8))


LAYOUTS = {
    "awq": Layout(
        (".qweight", ".qzeros", ".scales"),
        lambda stored: (8 * stored[".qweight"].shape[1], len(stored[".qweight"])),
        _awq,
    ),
    "gptq": _gptq(0x11111111),
    "gptq_v2": _gptq(0),
    "compressed-int4": Layout(
        (".weight_packed", ".weight_scale", ".weight_zero_point", ".weight_shape", ".weight_g_idx"),
        lambda stored: tuple(stored[".weight_shape"].tolist()),
        _compressed_int4,
        groups=".weight_g_idx",
        fused=Layout(("_packed", "_scale"), _fused_int4_shape, _fused_int4, replaced=""),
    ),
    "compressed-mxfp4": _fp4(".weight_packed", torch.uint8, None),
    "compressed-nvfp4": _fp4(
        ".weight_packed",
        torch.float8_e4m3fn,
        lambda stored: 1 / stored.read(".weight_global_scale", (), *_FLOATS).float(),
        ".weight_global_scale",
        ".input_global_scale",
    ),
    "modelopt": _fp4(
        ".weight",
        torch.float8_e4m3fn,
        lambda stored: stored.read(".weight_scale_2", (), *_FLOATS).float(),
        ".weight_scale_2",
        ".input_scale",
    ),
    "blocks": Layout(("_blocks", "_scales"), _blocks_shape, _blocks, replaced=""),
}
