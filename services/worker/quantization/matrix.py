"""What the formats that run on our own matmul kernels share."""

import torch
from torch import Tensor

from kvbaton.checkpoint.quant_config import QuantConfig

from ..kernels.dispatch import pair_for
from ..kernels.experts_ref import Routes
from ..kernels.operands import Epilogue, Matrix, Norm
from .base import LinearMethod


class MatrixMethod(LinearMethod[Matrix]):
    """A format whose layers are a `Matrix`, which kernels/linear.py and kernels/experts.py multiply."""

    def __init__(self, config: QuantConfig, device: torch.device) -> None:
        super().__init__(config, device)
        self._linear = pair_for("linear", device.type).linear
        self._grouped_matmul = pair_for("experts", device.type).grouped_matmul

    def apply(
        self, x: Tensor, weights: Matrix, norm: Norm | None, epilogue: Epilogue, out: Tensor | None
    ) -> Tensor:
        return self._linear(x, weights, norm, epilogue, out)

    def apply_experts(
        self, x: Tensor, weights: Matrix, routes: Routes, *, per_token: bool, activation: str | None
    ) -> Tensor:
        return self._grouped_matmul(x, weights, routes, per_token, activation)
