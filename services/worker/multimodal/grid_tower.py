"""What Qwen's towers share: they take an image of any size as a grid of patches, with 2D rotary positions.

The patches of all images are packed into one sequence. The few that are merged into a token are neighbours there.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kvbaton.checkpoint.checkpoint import Checkpoint
from kvbaton.errors import StartupError

from ..kernels.bidirectional_ref import Spans
from ..kernels.device import upload
from ..kernels.dispatch import pair_for
from ..kernels.operands import Matrix
from ..layers.bidirectional import project
from ..model_loader.config import count, head_count, parse_config
from ..model_loader.sharded_loader import Loader
from ..protocol.tower import TowerShape
from .tower import PATCHES_AT_ONCE, Encoding, Normalizer

Function = Callable[[Tensor], Tensor]
Grid = tuple[int, int]  # an image's rows and columns of tokens
EPS = 1e-6  # of every norm


@dataclass(frozen=True)
class Mlp:
    """A norm and two projections. As a merger, it takes the patches of a token as one input."""

    norm: Function
    up: Matrix
    activation: Function
    down: Matrix

    def __call__(self, x: Tensor) -> Tensor:
        inputs = self.norm(x).view(-1, self.up.weight.shape[1])
        return project(self.activation(project(inputs, self.up)), self.down)


class Layer(NamedTuple):
    """One layer of the tower."""

    norm: Function
    qkv: Matrix
    out: Matrix
    mlp: Mlp
    windowed: bool


class GridTower(ABC):
    """A subclass loads `layers` and `mergers`, and may divide images into windows."""

    # The last is where some versions of transformers save it.
    roots: tuple[str, ...] = ("model.visual.", "visual.", "model.language_model.visual.")
    deepstack = 0

    def __init__(self, checkpoint: Checkpoint, loader: Loader) -> None:
        assert checkpoint.vision
        whole, self.device = parse_config(checkpoint.config), loader.params.device
        self.config, self.loader, self.root = whole.vision_config, loader, loader.stored(*self.roots)
        config, self.outputs = self.config, count(whole.text_config, "hidden_size")
        self.hidden, self._heads = count(config, "hidden_size"), head_count(config)
        self.patch, self.merge = count(config, "patch_size"), count(config, "spatial_merge_size")
        if (dim := self.hidden // self._heads) % 4:
            raise StartupError(f"the config's head size must be a multiple of 4, not {dim}")
        if config.out_hidden_size != self.outputs:
            raise StartupError(
                f"it gives {config.out_hidden_size} values, and the decoder takes {self.outputs}"
            )
        self._kernels = pair_for("bidirectional", self.device.type)
        self._normalize = Normalizer(checkpoint.vision, loader)
        exponents = torch.arange(0, dim // 2, 2).float() / (dim // 2)
        self._frequencies = (1.0 / config.rope_parameters["rope_theta"] ** exponents).to(self.device)
        frames = count(config, "temporal_patch_size")
        self._embedding = loader.tensor(
            f"{self.root}patch_embed.proj.weight", self.hidden, 3, frames, self.patch, self.patch
        )
        self.layers = [
            self.load_layer(at, f"{self.root}blocks.{at}.") for at in range(count(config, "depth"))
        ]
        full_layers = sum(not layer.windowed for layer in self.layers)
        self.shape = TowerShape(self.hidden, len(self.layers), full_layers, self.merge**2)
        # For each of the features that a token gets: the layer whose output gives it, and how.
        self.mergers: list[tuple[int, Function]] = []

    @abstractmethod
    def load_layer(self, index: int, name: str) -> Layer: ...

    def load_attention(self, name: str) -> tuple[Matrix, Matrix]:
        matrix, hidden = self.loader.matrix, self.hidden
        return matrix(name, {"attn.qkv": 3 * hidden}, hidden), matrix(name, {"attn.proj": hidden}, hidden)

    def load_merger(self, norm: Function, up: str, down: str) -> Mlp:
        matrix, width = self.loader.matrix, self.hidden * self.merge**2
        return Mlp(norm, matrix("", {up: width}, width), F.gelu, matrix("", {down: self.outputs}, width))

    def windows(self, grid: Grid) -> tuple[np.ndarray, list[int]]:
        """The indices of an image's tokens, window by window, and how many each window has."""
        return np.arange(grid[0] * grid[1]), [grid[0] * grid[1]]

    def add_positions(self, x: Tensor, grid: Grid) -> None:  # noqa: B027
        """x: [rows, columns, merge, merge, hidden], an image's embedded patches."""

    def encode(self, images: list[Tensor]) -> Encoding:
        side, unit, shape = self.patch * self.merge, self.merge**2, self.shape
        grids = [(image.shape[0] // side, image.shape[1] // side) for image in images]
        order, rotations, whole, windows = self._arrange(grids)
        x = self._embed(images, grids).unflatten(0, (-1, unit)).index_select(0, order).flatten(0, 1)
        qkv = x.new_empty(len(x), 3, self._heads, self.hidden // self._heads)
        attended = torch.empty_like(qkv[:, 0], memory_format=torch.contiguous_format)
        features = x.new_empty(len(order), len(self.mergers), self.outputs)
        pieces = self._pieces(len(x))
        for index, layer in enumerate(self.layers):
            for rows in pieces:
                assert layer.qkv.bias is not None
                torch.addmm(layer.qkv.bias, layer.norm(x[rows]), layer.qkv.weight.T, out=qkv[rows].flatten(1))
            self._kernels.rotate(qkv, rotations)
            spans = windows if layer.windowed else whole
            for part in self._pieces(max(spans.sizes)):
                queries = range(part.start, part.stop)
                self._kernels.attend(qkv, spans, queries, attended)
                if not layer.windowed:
                    yield sum(shape.attention_flops(min(size, len(queries)), size) for size in spans.sizes)
            for rows in pieces:
                part_of_x = x[rows].add_(project(attended[rows].flatten(1), layer.out))
                part_of_x += layer.mlp(part_of_x)
                for at, (source, merger) in enumerate(self.mergers):
                    if source == index:
                        tokens = order[rows.start // unit : rows.stop // unit]
                        features[:, at].index_copy_(0, tokens, merger(part_of_x))
                yield shape.matmul_flops(len(part_of_x))
        return features

    def _pieces(self, patches: int) -> list[slice]:
        most = PATCHES_AT_ONCE[self.device.type] // self.merge**2 * self.merge**2
        return [slice(first, min(first + most, patches)) for first in range(0, patches, most)]

    def _arrange(self, grids: list[Grid]) -> tuple[Tensor, Tensor, Spans, Spans]:
        """The tokens in the order of their windows, the rotations of their patches, the images and the windows."""
        merge, first, orders, places = self.merge, 0, [], []
        windows: list[int] = []
        within = np.stack(np.divmod(np.arange(merge**2), merge), 1)
        for rows, columns in grids:
            order, sizes = self.windows((rows, columns))
            places.append(np.stack(np.divmod(order, columns), 1)[:, None] * merge + within)
            orders.append(first + order)
            first, windows = first + len(order), windows + sizes
        coordinates = upload(np.concatenate(places).reshape(-1, 2, 1).astype(np.float32), self.device)
        angles = (coordinates * self._frequencies).flatten(1)
        return (
            upload(np.concatenate(orders), self.device),
            torch.stack([angles.cos(), angles.sin()], 1),
            self._spans(list(map(len, orders)), are_windows=False),
            self._spans(windows, are_windows=True),
        )

    def _spans(self, tokens: list[int], *, are_windows: bool) -> Spans:
        sizes = [each * self.merge**2 for each in tokens]
        return Spans(sizes, upload(np.cumsum([0, *sizes], dtype=np.int32), self.device), are_windows)

    def _embed(self, images: list[Tensor], grids: list[Grid]) -> Tensor:
        """[patches, hidden], token by token and row by row."""
        merge, patch, weight = self.merge, self.patch, self._embedding
        cut = (
            image.view(rows, merge, patch, columns, merge, patch, 3).permute(0, 3, 1, 4, 2, 5, 6)
            for image, (rows, columns) in zip(images, grids, strict=True)
        )
        patches = torch.cat([each.reshape(-1, patch, patch, 3) for each in cut])
        x = weight.new_empty(len(patches), self.hidden)
        for part in self._pieces(len(x)):
            # The weights are for a few frames of a video, and an image stands for all of them.
            frames = (
                self._normalize(patches[part]).permute(0, 3, 1, 2)[:, :, None].expand(-1, *weight.shape[1:])
            )
            torch.mm(frames.flatten(1), weight.flatten(1).T, out=x[part])
        for each, grid in zip(
            x.split([rows * columns * merge**2 for rows, columns in grids]), grids, strict=True
        ):
            self.add_positions(each.view(*grid, merge, merge, -1), grid)
        return x
