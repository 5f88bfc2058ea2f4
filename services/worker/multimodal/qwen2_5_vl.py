"""The vision tower of Qwen2.5-VL, most of whose layers attend within windows."""

from functools import partial

import numpy as np

from kvbaton.checkpoint.checkpoint import Checkpoint
from kvbaton.errors import StartupError

from ..kernels.dispatch import kernels_for
from ..kernels.operands import Matrix, Norm
from ..model_loader.config import count
from ..model_loader.sharded_loader import Loader
from .grid_tower import EPS, Function, Grid, GridTower, Layer, Mlp

_ALIGN = 16  # the published MLP is 3,420 wide, and a GPU's fastest matmuls need aligned rows


class Qwen25Tower(GridTower):
    """It has RMSNorms and gated MLPs."""

    def __init__(self, checkpoint: Checkpoint, loader: Loader) -> None:
        super().__init__(checkpoint, loader)
        if self.config.hidden_act != "silu":
            raise StartupError(f"activation {self.config.hidden_act!r} is not supported; supported: silu")
        self._window = count(self.config, "window_size") // (self.merge * self.patch)  # its side, in tokens
        if not self._window:
            raise StartupError("the config's window_size is smaller than a token")
        name = f"{self.root}merger."
        merger = self.load_merger(self._norm(f"{name}ln_q"), f"{name}mlp.0", f"{name}mlp.2")
        self.mergers.append((len(self.layers) - 1, merger))

    def load_layer(self, index: int, name: str) -> Layer:
        windowed = index not in self.config.fullatt_block_indexes
        return Layer(self._norm(f"{name}norm1"), *self.load_attention(name), self._mlp(name), windowed)

    def windows(self, grid: Grid) -> tuple[np.ndarray, list[int]]:
        """Those at the right and bottom edges may be smaller. Equal sizes come together."""
        rows, columns = np.indices(grid).reshape(2, -1) // self._window
        window = rows * grid[1] + columns
        sizes = np.bincount(window)
        return np.lexsort((window, sizes[window])), np.sort(sizes[sizes > 0]).tolist()

    def _norm(self, name: str) -> Function:
        norm = Norm(self.loader.tensor(f"{name}.weight", self.hidden), EPS)
        return partial(kernels_for(self.device.type).rms_norm, norm=norm)

    def _mlp(self, name: str) -> Mlp:
        """The weights are views of matrices that are padded with zeros."""
        loader, hidden, width = self.loader, self.hidden, count(self.config, "intermediate_size")
        padded = width + -width % _ALIGN
        shapes = (2, padded, hidden), (2, padded), (hidden, padded)
        up, bias, down = (loader.allocate(*shape).zero_() for shape in shapes)
        for at, module in enumerate(("gate_proj", "up_proj")):
            loader.fill(f"{name}mlp.{module}.weight", up[at, :width])
            loader.fill(f"{name}mlp.{module}.bias", bias[at, :width])
        loader.fill(f"{name}mlp.down_proj.weight", down[:, :width])
        return Mlp(
            self._norm(f"{name}norm2"),
            Matrix(up.flatten(0, 1), bias.flatten()),
            kernels_for(self.device.type).gate,
            Matrix(down, loader.tensor(f"{name}mlp.down_proj.bias", hidden)),
        )
