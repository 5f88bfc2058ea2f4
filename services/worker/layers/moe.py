"""The mixture-of-experts block."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kvbaton.checkpoint.quant_config import QuantConfig
from kvbaton.errors import StartupError

from ..distributed.weight_shard import WeightShard
from ..kernels.dispatch import pair_for
from ..kernels.experts_ref import Routes, Routing
from ..kernels.lora_operands import LoraBatch
from ..kernels.operands import Epilogue, Matrix, Norm
from ..quantization.unquantized import UnquantizedMethod
from .block import Residual
from .build_context import BuildContext
from .linear import ExpertLinear, Linear
from .mlp import GatedMlp, SquaredReluMlp

_ROUTERS = "gate.weight", "router.weight", "router.layer.weight"
# The names under which checkpoints store all experts' matrices as one tensor.
_FUSED = {
    "gate_up_proj": ("experts.gate_up_proj", "input_linear.weight"),
    "up_proj": ("experts.up_proj",),
    "down_proj": ("experts.down_proj", "output_linear.weight"),
}
NUMBERED = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}  # Mixtral's names of an expert's modules


class _Float32Method(UnquantizedMethod):
    """For a router that was trained in float32."""

    def __init__(self, config: QuantConfig, device: torch.device) -> None:
        super().__init__(config, device)
        self._float32_linear = pair_for("linear", device.type).float32_linear

    def apply(
        self, x: Tensor, weights: Matrix, norm: Norm | None, epilogue: Epilogue, out: Tensor | None
    ) -> Tensor:
        return self._float32_linear(x, weights.weight)


class MoE:
    """Sends each token to a few of many experts, which are divided among the TP and DP ranks."""

    lists_experts = False  # whether `_add_experts` always needs `Routes.experts`

    def __init__(
        self,
        ctx: BuildContext,
        name: str,
        count: int,
        width: int,
        routing: Routing,
        *,
        shared: GatedMlp | SquaredReluMlp | None = None,
        shared_gate: str | None = None,
        activation: str | None = None,
        router: Linear | None = None,
    ) -> None:
        """`name` is the block's, as in "model.layers.0.mlp.". Every token also goes through the `shared` expert.

        shared_gate: the module within the block whose sigmoid weighs the shared expert.
        activation: "gelu_tanh", or "squared_relu" for experts without a gate. By default the config must say SiLU.
        """
        if not activation:
            ctx.require("hidden_act", "silu", "swish")
        _check(routing, count)
        hidden, stored = ctx.hidden, ctx.loader.stored(*(name + each for each in _ROUTERS))
        self._kernels, self._moe_kernels = ctx.kernels, ctx.pair("experts")
        self._ranks, self._local, self.routing = ctx.ranks, ctx.ranks.experts(count), routing
        self.router = router or ctx.unquantized_linear(stored.removesuffix(".weight"), count, hidden)
        if routing.bias is not None:
            self.router.method = _Float32Method(self.router.method.config, ctx.device)
        inner, self._shared, self._activation = self._expert_inputs(ctx), shared, activation or "silu"
        first, outputs = ("up_proj", width) if activation == "squared_relu" else ("gate_up_proj", 2 * width)
        self.gate_up = _load(ctx, name, first, WeightShard((count, outputs, inner), 0, (self._local,)))
        self.down = _load(ctx, name, "down_proj", WeightShard((count, inner, width), 0, (self._local,)))
        self._shared_gate = ctx.unquantized_linear(name + shared_gate, 1, hidden) if shared_gate else None

    def add(self, x: Tensor, residual: Residual, lora: LoraBatch | None) -> None:
        assert not residual.after
        shared = self._shared.partial_output(x, residual.before, lora) if self._shared else None
        normed, fused_gate = self._kernels.rms_norm(x, residual.before), None
        if self._shared_gate and shared is not None:
            if lora:
                shared.mul_(self._shared_gate(normed, lora).sigmoid_())
            else:
                fused_gate = self._shared_gate.weights.weight
        self._ranks.zero_except_on_first(x)
        self._add_routed(x, normed, lora, shared, fused_gate, residual.scale)

    def _add_routed(
        self, x: Tensor, normed: Tensor, lora: LoraBatch | None,
        shared: Tensor | None = None, fused_gate: Tensor | None = None, scale: float = 1.0,
    ) -> None:  # fmt: skip
        """Add the experts' outputs for `normed` to x, and sum x over the ranks."""
        ranks, total = self._ranks, x
        if ranks.sizes.dp > 1:  # every DP rank has padded its step to the same number of tokens
            normed, total = ranks.all_gather_dp(normed).flatten(0, 1), self._pad_to_all_ranks(x)
            shared = None if shared is None else self._pad_to_all_ranks(shared)
            lora = None  # it covers only this rank's tokens, so adapters on the router or experts are refused
        logits, normed = self._logits_and_inputs(normed, lora)
        listed = self.lists_experts or self.gate_up.needs_experts(lora) or self.down.needs_experts(lora)
        routes = self._moe_kernels.route(normed, logits, self.routing, fused_gate, self._local, listed)
        self._add_experts(total, normed, routes, shared, scale, lora)
        ranks.all_reduce_experts(total)
        if total is not x:
            x.copy_(total.unflatten(0, (ranks.sizes.dp, -1))[ranks.dp_rank])

    def _expert_inputs(self, ctx: BuildContext) -> int:
        return ctx.hidden

    def _logits_and_inputs(self, x: Tensor, lora: LoraBatch | None) -> tuple[Tensor, Tensor]:
        return self.router(x, lora), x

    def _add_experts(
        self,
        total: Tensor,
        x: Tensor,
        routes: Routes,
        shared: Tensor | None,
        scale: float,
        lora: LoraBatch | None,
    ) -> None:
        """Add this rank's term of the output to `total`."""
        if self._activation == "squared_relu":
            inner = self.gate_up(x, routes, lora).relu_().square_()
        else:
            inner = self.gate_up(x, routes, lora, self._activation)
        self._moe_kernels.add_weighted(total, self.down(inner, routes, lora), routes, shared, scale)

    def _pad_to_all_ranks(self, x: Tensor) -> Tensor:
        """With zeros for the tokens of the other DP ranks."""
        before, after = self._ranks.dp_rank, self._ranks.sizes.dp - self._ranks.dp_rank - 1
        return F.pad(x, (0, 0, before * len(x), after * len(x)))


class LatentMoE(MoE):
    """Its routed experts work on a narrower projection of the hidden state. Every rank has both projections."""

    def __init__(self, ctx: BuildContext, name: str, *arguments: Any, **options: Any) -> None:
        super().__init__(ctx, name, *arguments, **options)
        latent = self._expert_inputs(ctx)
        self._narrow = ctx.linear(name, {"fc1_latent_proj": latent}, ctx.hidden)
        self._widen = ctx.linear(name, {"fc2_latent_proj": ctx.hidden}, latent)

    def _expert_inputs(self, ctx: BuildContext) -> int:
        return ctx.count("moe_latent_size")

    def _add_experts(
        self,
        total: Tensor,
        x: Tensor,
        routes: Routes,
        shared: Tensor | None,
        scale: float,
        lora: LoraBatch | None,
    ) -> None:
        latent = self._narrow(x, lora)
        super()._add_experts(mixed := torch.zeros_like(latent), latent, routes, None, 1.0, lora)
        self._widen(mixed, lora, None, Epilogue(None, float(scale)), total)
        if shared is not None:
            total.add_(shared, alpha=scale)


def stored_block(ctx: BuildContext, layer: str) -> str:
    """The name of a layer's block, for the families whose checkpoints and `transformers` modules differ in it."""
    return ctx.loader.stored(f"{layer}block_sparse_moe.", f"{layer}mlp.")


def _load(ctx: BuildContext, block: str, projection: str, shard: WeightShard) -> ExpertLinear:
    """From one fused tensor, or from a module for each expert."""
    (_, outputs, inputs), (local,) = shard.whole, shard.runs
    stored = ctx.loader.stored(*(block + each for each in (*_FUSED[projection], "experts.0.")))
    shards = {stored: shard}
    if stored.endswith("experts.0."):
        kinds = [f"{kind}_proj" for kind in projection.removesuffix("_proj").split("_")]
        if ctx.loader.stored(stored + kinds[0], f"{stored}w1.") != stored + kinds[0]:
            kinds = [NUMBERED[kind] for kind in kinds]
        whole = WeightShard((outputs // len(kinds), inputs), 0, (range(outputs // len(kinds)),))
        shards = {f"{block}experts.{expert}.{kind}.weight": whole for expert in local for kind in kinds}
    method, weights = ctx.loader.stack(shards, experts=len(local))
    ctx.linears.append(linear := ExpertLinear(method, weights, f"{block}experts.{projection}", shard))
    return linear


def _check(routing: Routing, count: int) -> None:
    size, rest = divmod(count, routing.groups)
    if rest or routing.top_groups > routing.groups or (routing.top_groups < routing.groups and size < 2):
        raise StartupError(
            f"the config's n_group of {routing.groups} and topk_group of {routing.top_groups} "
            f"do not fit its {count} experts"
        )
    if routing.top > size * routing.top_groups:
        raise StartupError(
            f"the config's num_experts_per_tok of {routing.top} is above the "
            f"{size * routing.top_groups} experts that a token can choose from"
        )
