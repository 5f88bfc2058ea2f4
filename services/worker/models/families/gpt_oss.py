"""gpt-oss: attention sinks, sliding and full layers in turns, and experts with biases and a clamped gate."""

from torch import Tensor

from kvbaton.checkpoint.checkpoint import Checkpoint

from ...kernels.experts_ref import Routes, Routing
from ...kernels.lora_operands import LoraBatch
from ...layers.attention import Attention
from ...layers.block import pre_norm_layer
from ...layers.build_context import BuildContext
from ...layers.moe import MoE
from ...model_loader.sharded_loader import Loader
from ..decoder import Decoder


class _Experts(MoE):
    """The rows of `gate_up_proj` alternate between gate and up. Every rank has the biases of all experts."""

    lists_experts = True

    def __init__(self, ctx: BuildContext, name: str) -> None:
        count, width = ctx.count("num_local_experts"), ctx.count("intermediate_size")
        router = ctx.unquantized_linear(f"{name}router", count, ctx.hidden, bias=True)
        super().__init__(
            ctx, name, count, width, Routing(ctx.count("num_experts_per_tok"), True), router=router
        )
        self._limit = float(getattr(ctx.config, "swiglu_limit", 7.0))
        self._gate_up_bias = ctx.loader.tensor(f"{name}experts.gate_up_proj_bias", count, 2 * width)
        self._down_bias = ctx.loader.tensor(f"{name}experts.down_proj_bias", count, ctx.hidden)
        for linear in (self.gate_up, self.down):
            ctx.linears.remove(linear)  # PEFT's adapters for these would be transposed

    def _add_experts(
        self,
        total: Tensor,
        x: Tensor,
        routes: Routes,
        shared: Tensor | None,
        scale: float,
        lora: LoraBatch | None,
    ) -> None:
        kernels, bias = self._moe_kernels, None if self._local.start else self._down_bias  # one rank adds it
        inner = kernels.clamped_gate(self.gate_up(x, routes, None), self._gate_up_bias, routes, self._limit)
        kernels.add_weighted(total, self.down(inner, routes, None), routes, shared, scale, bias)


def load(checkpoint: Checkpoint, loader: Loader) -> Decoder:
    ctx, layers = BuildContext(checkpoint, loader), []
    # The other stages' layers count too, since an update checks their shapes.
    for index in range(ctx.count("num_hidden_layers")):
        loader.params.transposed |= {
            f"{ctx.root}layers.{index}.mlp.experts.{each}_proj" for each in ("gate_up", "down")
        }
    bias, windows = ctx.config.attention_bias, ctx.windows()
    for index, name in ctx.layers():
        attention = Attention(
            ctx, name, ctx.rotations(), qkv_bias=bias, out_bias=bias, window=windows[index], sinks=True
        )
        layers.append(pre_norm_layer(ctx, name, attention, _Experts(ctx, f"{name}mlp.")))
    return Decoder(ctx, layers)
