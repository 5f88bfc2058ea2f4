"""A mixture of experts, in torch."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .fp8_ref import widen
from .operands import Linear


class Routing(NamedTuple):
    """Scores are a softmax over the experts; with a `bias`, they are sigmoids."""

    top: int
    normalised: bool  # whether the chosen scores are made to add up to 1
    scale: float = 1.0
    bias: Tensor | None = None  # [experts], float32; it changes the choice, and not the weights
    groups: int = 1  # of neighbouring experts; a group scores the sum of its best two
    top_groups: int = 1


class Mixture(NamedTuple):
    routing: Routing
    gate_up: Linear  # [experts, 2 * width, hidden], with no bias
    down: Linear  # [experts, hidden, width]
    shared_gate: Tensor | None  # [1, hidden]; the sigmoid of its product weighs the shared expert
    first: int = 0  # the experts here are a run of all that the router knows; the others add nothing


def add_experts(
    residual: Tensor, x: Tensor, logits: Tensor, mixture: Mixture, shared: Tensor | None, scale: float
) -> None:
    """residual += scale * (the weighted outputs of the experts that `logits` choose for x, and `shared`)

    logits: [tokens, experts]. The other tensors are [tokens, hidden].
    """
    weights, chosen = route(logits, mixture.routing)
    total = torch.zeros_like(x, dtype=torch.float32)
    chosen -= mixture.first
    for expert in chosen[(chosen >= 0) & (chosen < len(mixture.down.weight))].unique().tolist():
        tokens, ranks = torch.where(chosen == expert)
        gate, up = _product(x[tokens], mixture.gate_up, expert).chunk(2, dim=1)
        total[tokens] += _product(F.silu(gate) * up, mixture.down, expert) * weights[tokens, ranks, None]
    if shared is not None:
        total += (
            shared if mixture.shared_gate is None else shared * F.linear(x, mixture.shared_gate).sigmoid()
        )
    residual.add_(total, alpha=scale)


def _product(x: Tensor, stack: Linear, expert: int) -> Tensor:
    weight = stack.weight[expert]
    return F.linear(x, weight if stack.scales is None else widen(weight, stack.scales[expert]).to(x.dtype))


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """The weights and the indices of each token's experts, both [tokens, top]."""
    scores = logits.float().softmax(1) if routing.bias is None else logits.float().sigmoid()
    merits = scores if routing.bias is None else scores + routing.bias
    if routing.top_groups < routing.groups:
        grouped = merits.unflatten(1, (routing.groups, -1))
        losers = (
            grouped.topk(2).values.sum(2).topk(routing.groups - routing.top_groups, largest=False).indices
        )
        merits = grouped.scatter(1, losers[..., None].expand(-1, -1, grouped.shape[2]), -torch.inf).flatten(1)
    chosen = merits.topk(routing.top).indices
    weights = scores.gather(1, chosen)
    if routing.normalised:
        weights /= weights.sum(1, keepdim=True) + 1e-20
    return weights * routing.scale, chosen
