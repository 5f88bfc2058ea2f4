"""The MLPs: gated, or with a squared ReLU."""

from torch import Tensor

from ..distributed.partition import scaled
from ..kernels.lora_operands import LoraBatch
from ..kernels.operands import Epilogue, Norm
from .block import Residual
from .build_context import BuildContext

_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}


class GatedMlp:
    """down(activation(gate(x)) * up(x)), with the intermediate width sharded over the TP ranks."""

    def __init__(
        self,
        ctx: BuildContext,
        name: str,
        width: int | None = None,
        *,
        bias: bool = False,
        activation_field: str = "hidden_act",
        inputs: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj"),
        output: str = "mlp.down_proj",
    ) -> None:
        """`name` is the layer's. `inputs` names the gate and the up projection, or one matrix with both."""
        width = width or ctx.count("intermediate_size")
        self._ctx, self._gate = ctx, Epilogue(_ACTIVATIONS[ctx.require(activation_field, *_ACTIVATIONS)])
        own, halves = ctx.ranks.width(width), 2 // len(inputs)
        rows = dict.fromkeys(inputs, tuple(scaled(own, 1, half * width) for half in range(halves)))
        self._gate_up = ctx.linear(name, dict.fromkeys(inputs, halves * width), ctx.hidden, bias, rows)
        self._down = ctx.linear(name, {output: ctx.hidden}, width, bias, columns=own)

    def add(self, x: Tensor, residual: Residual, lora: LoraBatch | None) -> None:
        residual.add(self._ctx, x, self._gate_up(x, lora, residual.before, self._gate), self._down, lora)

    def partial_output(self, x: Tensor, norm: Norm, lora: LoraBatch | None) -> Tensor:
        """This TP rank's term of the output, for a shared expert."""
        return self._down(self._gate_up(x, lora, norm, self._gate), lora)


class SquaredReluMlp:
    """down(relu(up(x)) ** 2), with the intermediate width sharded over the TP ranks."""

    def __init__(self, ctx: BuildContext, name: str, width: int) -> None:
        """`name` is the block's."""
        self._ctx, own = ctx, ctx.ranks.width(width)
        self._up = ctx.linear(name, {"up_proj": width}, ctx.hidden, rows={"up_proj": (own,)})
        self._down = ctx.linear(name, {"down_proj": ctx.hidden}, width, columns=own)

    def add(self, x: Tensor, residual: Residual, lora: LoraBatch | None) -> None:
        residual.add(self._ctx, x, self._up(x, lora, residual.before).relu_().square_(), self._down, lora)

    def partial_output(self, x: Tensor, norm: Norm, lora: LoraBatch | None) -> Tensor:
        return self._down(self._up(x, lora, norm).relu_().square_(), lora)
