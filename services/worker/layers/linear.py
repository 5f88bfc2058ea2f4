"""Linear layers: weights in any format, the method that multiplies by them, and LoRA around that."""

from typing import Any

from torch import Tensor

from ..distributed.weight_shard import WeightShard
from ..kernels.dispatch import kernels_for, pair_for
from ..kernels.experts_ref import Routes
from ..kernels.lora_operands import LoraBatch, LoraWeights
from ..kernels.operands import PLAIN, Epilogue, Norm
from ..quantization.base import LinearMethod


class _LinearBase:
    def __init__(self, method: LinearMethod[Any], weights: Any) -> None:
        self.method, self.weights = method, weights
        self.lora: LoraWeights | None = None
        self._kernels = kernels_for(method.device.type)

    def enable_lora(self, lora: LoraWeights) -> None:
        self.lora, self._lora_kernels = lora, pair_for("lora", lora.a.device.type)


class Linear(_LinearBase):
    """One or more modules of the checkpoint that share an input, stacked into one matmul."""

    def __init__(self, method: LinearMethod[Any], weights: Any, modules: dict[str, WeightShard]) -> None:
        """modules: this rank's shard of each, in the order of the outputs."""
        super().__init__(method, weights)
        self.modules = modules

    def __call__(
        self,
        x: Tensor,
        lora: LoraBatch | None = None,
        norm: Norm | None = None,
        epilogue: Epilogue = PLAIN,
        out: Tensor | None = None,
    ) -> Tensor:
        """x: contiguous [tokens, inputs]. An epilogue that adds the result does so to `out`."""
        if lora is None or self.lora is None:
            return self.method.apply(x, self.weights, norm, epilogue, out)
        # The adapter needs the normed input, and changes the output before the gate, so neither is fused.
        if norm:
            x = self._kernels.rms_norm(x, norm)
        if epilogue.activation:
            both = self.method.apply(x, self.weights, None, PLAIN, None)
            return self._lora_kernels.add_lora_and_gate(both, x, self.lora, lora, epilogue.activation)
        out = self.method.apply(x, self.weights, None, epilogue, out)
        self._lora_kernels.add_lora(
            out, x, self.lora, lora, 1.0 if epilogue.added is None else epilogue.added
        )
        return out


class ExpertLinear(_LinearBase):
    """The same projection of each routed expert that this rank holds."""

    def __init__(self, method: LinearMethod[Any], weights: Any, name: str, shard: WeightShard) -> None:
        """name: that of `transformers`' fused parameter. shard: of that parameter, [experts, outputs, inputs]."""
        super().__init__(method, weights)
        self.name, self.shard = name, shard
        self._first = name.endswith("up_proj")  # it takes a row for each token

    def needs_experts(self, lora: LoraBatch | None) -> bool:
        """Whether `Routes.experts` must be filled in: for the format, or to find each pair's adapter."""
        return bool(lora and self.lora) or self.method.needs_experts

    def __call__(
        self, x: Tensor, routes: Routes, lora: LoraBatch | None, activation: str | None = None
    ) -> Tensor:
        """Returns a row for each (token, expert) pair. With the `activation`, its first half gates the second."""
        if lora is None or self.lora is None:
            return self.method.apply_experts(
                x, self.weights, routes, per_token=self._first, activation=activation
            )
        out = self.method.apply_experts(x, self.weights, routes, per_token=self._first, activation=None)
        self._lora_kernels.add_expert_lora(out, x, self.lora, lora, routes, self._first)
        return self._kernels.gate(out, activation) if activation else out
