"""Modules that share an input, but cannot share a matmul, because a checkpoint has them in different forms."""

from typing import Any

import torch
from torch import Tensor

from ..kernels.dispatch import kernels_for
from ..kernels.operands import PLAIN, Epilogue, Norm
from .base import LinearMethod
from .unquantized import UnquantizedMethod


class ConcatenatedMethod(UnquantizedMethod):
    """Its weights are a list of parts, each with a method of its own."""

    def apply(
        self, x: Tensor, weights: Any, norm: Norm | None, epilogue: Epilogue, out: Tensor | None
    ) -> Tensor:
        parts: list[tuple[LinearMethod[Any], Any]] = weights
        whole = torch.cat([method.apply(x, own, norm, PLAIN, None) for method, own in parts], 1)
        if epilogue.activation:
            return kernels_for(self.device.type).gate(whole, epilogue.activation)
        return whole if out is None or epilogue.added is None else out.add_(whole, alpha=epilogue.added)
