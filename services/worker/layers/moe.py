"""The feed-forward block that sends each token to a few of many experts."""

import torch.nn.functional as F
from torch import Tensor

from kvbaton.errors import StartupError

from ..kernels.experts_ref import Mixture, Routing
from ..kernels.operands import Linear
from ..model_loader.safetensors_reader import Part
from ..model_loader.sharded_loader import Loader
from .block import Branch
from .build_context import BuildContext
from .mlp import GatedMlp

_ROUTERS = "gate.weight", "router.weight", "router.layer.weight"
_FUSED = {"experts.gate_up_proj": "experts.down_proj", "input_linear.weight": "output_linear.weight"}


class Experts:
    def __init__(
        self,
        parts: BuildContext,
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
        self._ranks, own = parts.ranks, parts.ranks.experts(count)
        spelling = loader.stored(*(name + each for each in (*_FUSED, "experts.0."))).removeprefix(name)
        if spelling in _FUSED:
            gate_up = loader.stack({name + spelling: Part((count, 2 * width, hidden), 0, (own,))})
            down = loader.stack({name + _FUSED[spelling]: Part((count, hidden, width), 0, (own,))})
        else:
            gate_up = _by_expert(loader, name, own, ("gate", "up"), width, hidden)
            down = _by_expert(loader, name, own, ("down",), hidden, width)
        gate = loader.tensor(f"{name}{shared_gate}.weight", 1, hidden) if shared_gate else None
        self.mixture, self._shared = Mixture(routing, gate_up, down, gate, own.start), shared

    def add(self, x: Tensor, branch: Branch) -> None:
        assert not branch.after
        kernels, shared = self._kernels, None
        if mlp := self._shared:
            shared = kernels.product(kernels.norm_gated_linear(x, branch.before, mlp.gate_up), mlp.down)
        normed = kernels.rms_norm(x, branch.before)
        ranks, total = self._ranks, x
        ranks.count_once(x)
        if ranks.sizes.dp > 1:  # every replica has padded its step to as many tokens
            normed, total = ranks.of_replicas(normed).flatten(0, 1), self._among_replicas(x)
            shared = None if shared is None else self._among_replicas(shared)
        self._add_experts(total, normed, self.logits(normed), self.mixture, shared, branch.scale)
        ranks.sum_experts(total)
        if total is not x:
            x.copy_(total.unflatten(0, (ranks.sizes.dp, -1))[ranks.replica])

    def _among_replicas(self, x: Tensor) -> Tensor:
        """With zeros for the tokens of the others."""
        before, after = self._ranks.replica, self._ranks.sizes.dp - self._ranks.replica - 1
        return F.pad(x, (0, 0, before * len(x), after * len(x)))

    def logits(self, normed: Tensor) -> Tensor:
        if self.mixture.routing.bias is not None:  # such routers were trained in float32
            return F.linear(normed.float(), self._router.float())
        return self._kernels.product(normed, Linear(self._router, None))


def _by_expert(loader: Loader, name: str, own: range, kinds: tuple[str, ...], *shape: int) -> Linear:
    names = (f"{name}experts.{expert}.{kind}_proj.weight" for expert in own for kind in kinds)
    weight, _, scales = loader.stack(dict.fromkeys(names, Part(shape, 0, (range(shape[0]),))))
    split = len(own), -1
    return Linear(weight.unflatten(0, split), None, None if scales is None else scales.unflatten(0, split))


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
