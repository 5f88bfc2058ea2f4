"""The feed-forward block that sends each token to a few of many experts."""

import torch.nn.functional as F
from torch import Tensor

from kvbaton.errors import StartupError

from ..kernels.experts_ref import Mixture, Routing
from ..kernels.operands import Linear
from .layer import Branch
from .mlp import GatedMlp
from .parts import Parts

_ROUTERS = "gate.weight", "router.weight", "router.layer.weight"
_FUSED = {"experts.gate_up_proj": "experts.down_proj", "input_linear.weight": "output_linear.weight"}


class Experts:
    def __init__(
        self,
        parts: Parts,
        name: str,
        count: int,
        width: int,
        routing: Routing,
        *,
        shared: GatedMlp | None = None,
        shared_gate: str | None = None,
    ) -> None:
        """`name` is the block's, as in "model.layers.0.mlp.". Every token also goes through `shared`.

        shared_gate: as in "shared_expert_gate", within the block.
        """
        parts.require("hidden_act", "silu", "swish")
        _check(routing, count)
        loader, hidden = parts.loader, parts.hidden
        self._kernels, self._add_experts = parts.kernels, parts.pair("experts").add_experts
        self._router = loader.tensor(loader.stored(*(name + each for each in _ROUTERS)), count, hidden)
        gate_up, down = (
            loader.store.allocate(count, 2 * width, hidden),
            loader.store.allocate(count, hidden, width),
        )
        spelling = loader.stored(*(name + each for each in (*_FUSED, "experts.0."))).removeprefix(name)
        if spelling in _FUSED:
            loader.fill(name + spelling, gate_up)
            loader.fill(name + _FUSED[spelling], down)
        else:
            for expert in range(count):
                targets = {
                    "gate": gate_up[expert, :width],
                    "up": gate_up[expert, width:],
                    "down": down[expert],
                }
                for part, target in targets.items():
                    loader.fill(f"{name}experts.{expert}.{part}_proj.weight", target)
        gate = loader.tensor(f"{name}{shared_gate}.weight", 1, hidden) if shared_gate else None
        self.mixture, self._shared = Mixture(routing, gate_up, down, gate), shared

    def add(self, x: Tensor, branch: Branch) -> None:
        assert not branch.after
        kernels, shared = self._kernels, None
        if mlp := self._shared:
            shared = kernels.product(kernels.norm_gated_linear(x, branch.before, mlp.gate_up), mlp.down)
        normed = kernels.rms_norm(x, branch.before)
        self._add_experts(x, normed, self.logits(normed), self.mixture, shared, branch.scale)

    def logits(self, normed: Tensor) -> Tensor:
        if self.mixture.routing.bias is not None:  # such routers were trained in float32
            return F.linear(normed.float(), self._router.float())
        return self._kernels.product(normed, Linear(self._router, None))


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
