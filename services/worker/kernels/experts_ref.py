"""A mixture of experts, in torch: routing, a grouped matmul, and the weighted sum."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .fp8_ref import dequantize
from .linear_ref import gate
from .operands import Matrix

QUICK_GELU = 1.702  # x * sigmoid(x * this) is close to GELU


class Routing(NamedTuple):
    """How a router chooses experts. Scores are a softmax over the experts; with a `bias`, they are sigmoids."""

    top: int
    normalized: bool  # whether the chosen scores are made to add up to 1
    scale: float = 1.0
    bias: Tensor | None = None  # [experts], float32; it changes the choice, and not the weights
    groups: int = 1  # of neighbouring experts; a group scores the sum of its best two
    top_groups: int = 1
    logit_scale: float = 1.0
    expert_scales: Tensor | None = None  # [experts]; each multiplies its expert's weight, after all else


class Routes(NamedTuple):
    """The router's choices for a step. A *pair* is a token and its k-th expert, and has the number token * top + k."""

    weights: Tensor  # [tokens, top + 1], float32; the last is the shared expert's
    counts: Tensor  # [local experts], int32
    pairs: Tensor  # [local experts, tokens], int32; the first `counts` of each, in any order
    experts: Tensor | None  # [pairs], int32, among all experts; only if it was asked for
    top: int
    local: range  # the experts that this rank holds
    total: int  # the experts that the router knows


def route(
    x: Tensor, logits: Tensor, routing: Routing, shared_gate: Tensor | None, local: range, list_experts: bool
) -> Routes:
    """logits: [tokens, experts]. The shared expert's weight is 1, or the sigmoid of x times `shared_gate`."""
    (tokens, total), (weights, chosen) = logits.shape, top_experts(logits, routing)
    shared = torch.ones(tokens, 1) if shared_gate is None else F.linear(x, shared_gate).float().sigmoid()
    experts, order = chosen.flatten().sort(stable=True)
    counts, pairs = experts.bincount(minlength=total), torch.empty(total, tokens, dtype=torch.int32)
    pairs[experts, torch.arange(len(order)) - (counts.cumsum(0) - counts)[experts]] = order.int()
    here, listed = slice(local.start, local.stop), chosen.flatten().int() if list_experts else None
    return Routes(
        torch.cat([weights, shared], 1), counts[here].int(), pairs[here], listed, routing.top, local, total
    )


def grouped_matmul(
    x: Tensor, stack: Matrix, routes: Routes, per_token: bool, activation: str | None
) -> Tensor:
    """Multiply each pair's input by its expert's matrix in `stack`, [local experts, outputs, inputs].

    x has a row for each token if `per_token`, and else for each pair. Returns [pairs, outputs], or half as many with
    the activation of a gate. The rows of other ranks' pairs are undefined if `per_token`, else zero.
    """

    def weight_of(expert: int) -> Tensor:
        weight = stack.weight[expert]
        return weight if stack.scales is None else dequantize(weight, stack.scales[expert]).to(x.dtype)

    return by_expert(x, weight_of, stack.weight.shape[1], routes, per_token, activation)


def by_expert(
    x: Tensor,
    weight_of: Callable[[int], Tensor],
    rows: int,
    routes: Routes,
    per_token: bool,
    activation: str | None,
) -> Tensor:
    """`grouped_matmul` for any format. `weight_of` gives a local expert's unquantized matrix, of this many rows."""
    out = x.new_zeros(len(routes.weights) * routes.top, rows // (2 if activation else 1))
    for expert, count in enumerate(routes.counts.tolist()):
        if count:
            pairs = routes.pairs[expert, :count].long()
            inputs = x.index_select(0, pairs // routes.top if per_token else pairs)
            result = F.linear(inputs, weight_of(expert))
            out.index_copy_(0, pairs, gate(result, activation) if activation else result)
    return out


def clamped_gate(both: Tensor, bias: Tensor, routes: Routes, limit: float) -> Tensor:
    """The activation of gpt-oss. both [pairs, 2 * width] and bias [all experts, 2 * width] alternate gate and up."""
    gates, ups = (both.float() + bias[routes.experts]).unflatten(1, (-1, 2)).unbind(2)
    gates = gates.clamp(max=limit)
    return (gates * (gates * QUICK_GELU).sigmoid() * (ups.clamp(-limit, limit) + 1)).to(both.dtype)


def add_weighted(
    residual: Tensor,
    outputs: Tensor,
    routes: Routes,
    shared: Tensor | None,
    scale: float,
    bias: Tensor | None = None,
) -> None:
    """residual [tokens, hidden] += scale * the weighted sum of outputs [pairs, hidden] and shared [tokens, hidden]

    bias: [all experts, hidden], added to the outputs first. It needs `Routes.experts`.
    """
    if bias is not None:
        outputs = outputs + bias[routes.experts]
    total = (outputs.unflatten(0, (-1, routes.top)) * routes.weights[:, :-1, None]).sum(1)
    if shared is not None:
        total += shared * routes.weights[:, -1:]
    residual.add_(total, alpha=scale)


def most_tiles(pairs: int, experts: int, height: int) -> int:
    """The tiles of `height` pairs that a kernel may need, however the pairs fall to the experts."""
    busy = min(experts, pairs)
    return busy + (pairs - busy) // height


def top_experts(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """The weights and the indices of each token's experts, both [tokens, top]."""
    logits = logits.float() * routing.logit_scale
    scores = logits.softmax(1) if routing.bias is None else logits.sigmoid()
    biased = scores if routing.bias is None else scores + routing.bias
    if routing.top_groups < routing.groups:
        grouped = biased.unflatten(1, (routing.groups, -1))
        losers = (
            grouped.topk(2).values.sum(2).topk(routing.groups - routing.top_groups, largest=False).indices
        )
        biased = grouped.scatter(1, losers[..., None].expand(-1, -1, grouped.shape[2]), -torch.inf).flatten(1)
    chosen = biased.topk(routing.top).indices
    weights = scores.gather(1, chosen)
    if routing.normalized:
        weights /= weights.sum(1, keepdim=True) + 1e-20
    if routing.expert_scales is not None:
        weights *= routing.expert_scales[chosen]
    return weights * routing.scale, chosen
