"""The vision tower of Qwen3-VL and Qwen3.5. In Qwen3-VL, some inner layers feed the decoder too (DeepStack)."""

import math

import torch.nn.functional as F
from torch import Tensor

from kvbaton.checkpoint.checkpoint import Checkpoint

from ..layers.bidirectional import activation, layer_norm
from ..model_loader.config import count
from ..model_loader.sharded_loader import Loader
from .grid_tower import EPS, Function, Grid, GridTower, Layer, Mlp


class Qwen3Tower(GridTower):
    """Every layer attends across the whole image."""

    def __init__(self, checkpoint: Checkpoint, loader: Loader) -> None:
        super().__init__(checkpoint, loader)
        root, positions = self.root, count(self.config, "num_position_embeddings")
        self._bias = loader.tensor(f"{root}patch_embed.proj.bias", self.hidden)
        self._positions = loader.tensor(f"{root}pos_embed.weight", positions, self.hidden)
        self.mergers.append((len(self.layers) - 1, self._merger(f"{root}merger.", self.hidden)))
        # Qwen3.5's configs have the field, and its models ignore it.
        has_deepstack = checkpoint.config["model_type"].startswith("qwen3_vl")
        sources = list(self.config.deepstack_visual_indexes) if has_deepstack else []
        for index in (index for index in range(len(self.layers)) if index in sources):
            name = f"{root}deepstack_merger_list.{sources.index(index)}."
            self.mergers.append((index, self._merger(name, self.hidden * self.merge**2)))
        self.deepstack = len(self.mergers) - 1

    def load_layer(self, index: int, name: str) -> Layer:
        loader, hidden, width = self.loader, self.hidden, count(self.config, "intermediate_size")
        mlp = Mlp(
            self._norm(f"{name}norm2", hidden),
            loader.matrix(name, {"mlp.linear_fc1": width}, hidden),
            activation(self.config.hidden_act),
            loader.matrix(name, {"mlp.linear_fc2": hidden}, width),
        )
        return Layer(self._norm(f"{name}norm1", hidden), *self.load_attention(name), mlp, False)

    def add_positions(self, x: Tensor, grid: Grid) -> None:
        """A learned square of embeddings is stretched over the image."""
        (rows, columns), merge, side = grid, self.merge, math.isqrt(len(self._positions))
        square = self._positions[: side**2].view(1, side, side, -1).permute(0, 3, 1, 2)
        stretched = F.interpolate(
            square, (rows * merge, columns * merge), mode="bilinear", align_corners=True
        )
        x += self._bias
        x += stretched.view(-1, rows, merge, columns, merge).permute(1, 3, 2, 4, 0)

    def _norm(self, name: str, width: int) -> Function:
        """It spans `width` values: a patch, or all those of a token."""
        norm = layer_norm(self.loader, name, width, EPS)
        return lambda x: norm(x.view(-1, width))

    def _merger(self, name: str, width: int) -> Function:
        return self.load_merger(self._norm(f"{name}norm", width), f"{name}linear_fc1", f"{name}linear_fc2")
