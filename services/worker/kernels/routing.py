"""Chooses each token's experts, and lists the tokens of each expert, in one pass."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .experts_ref import Mixture
from .launch import await_inputs, early_start


class Routes(NamedTuple):
    """A pair is one token at one of its experts, and has the number token * top + rank."""

    weights: Tensor  # [tokens, top + 1], float32; the last is the shared expert's
    counts: Tensor  # [experts], int32
    pairs: Tensor  # [experts, tokens], int32; the first `counts` of each, in any order


def route(x: Tensor, logits: Tensor, mixture: Mixture) -> Routes:
    (tokens, experts), routing, power = logits.shape, mixture.routing, triton.next_power_of_2
    counts = torch.zeros(experts, dtype=torch.int32, device=x.device)
    routes = Routes(
        x.new_empty(tokens, routing.top + 1, dtype=torch.float32), counts, counts.new_empty(experts, tokens)
    )
    groups = routing.groups if routing.top_groups < routing.groups else 1
    _route[(tokens,)](
        logits, routing.bias, x, mixture.shared_gate, *routes, float(routing.scale),
        routing.top, power(routing.top), routing.normalised, groups, power(groups), routing.top_groups,
        experts // groups, power(experts // groups), x.shape[1], power(x.shape[1]),
        num_warps=1 if mixture.shared_gate is None else 4, **early_start(x.device),
    )  # fmt: skip
    return routes


@triton.jit
def _route(
    logits: tl.tensor, bias: tl.tensor, x: tl.tensor, shared_gate: tl.tensor,
    weights: tl.tensor, counts: tl.tensor, pairs: tl.tensor, scale: float,
    TOP: tl.constexpr, TOP_BLOCK: tl.constexpr, NORMALISED: tl.constexpr,
    GROUPS: tl.constexpr, GROUPS_BLOCK: tl.constexpr, TOP_GROUPS: tl.constexpr,
    SIZE: tl.constexpr, SIZE_BLOCK: tl.constexpr, HIDDEN: tl.constexpr, HIDDEN_BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """One program: one token. Experts are laid out as [group, member]."""
    EXPERTS: tl.constexpr = GROUPS * SIZE
    token, tokens = tl.program_id(0), tl.num_programs(0)
    group, member = tl.arange(0, GROUPS_BLOCK)[:, None], tl.arange(0, SIZE_BLOCK)[None, :]
    real = (group < GROUPS) & (member < SIZE)
    expert = tl.where(real, group * SIZE + member, EXPERTS)
    await_inputs(EARLY)
    given = tl.load(logits + token * EXPERTS + expert, real, 0.0).to(tl.float32)
    if bias is None:
        merits = given
        scores = tl.where(real, tl.exp(given - tl.max(tl.where(real, given, -float("inf")))), 0.0)
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(given)
        merits = scores + tl.load(bias + expert, real, 0.0)
    # A padding token may be NaN, and must still choose distinct experts that exist.
    merits = tl.where(real, tl.where(tl.abs(merits) < 1e30, merits, 0.0), -float("inf"))
    if GROUPS > 1:
        merits = _in_best_groups(merits, group, member, TOP_GROUPS)

    ranks = tl.arange(0, TOP_BLOCK)
    chosen, shares = tl.zeros([TOP_BLOCK], tl.int32), tl.zeros([TOP_BLOCK], tl.float32)
    for rank in tl.static_range(TOP):
        best = tl.min(tl.where(merits == tl.max(merits), expert, EXPERTS))
        chosen = tl.where(ranks == rank, best, chosen)
        shares = tl.where(ranks == rank, tl.sum(tl.where(expert == best, scores, 0.0)), shares)
        merits = tl.where(expert == best, -float("inf"), merits)
    if NORMALISED:
        shares /= tl.sum(shares) + 1e-20
    tl.store(weights + token * (TOP + 1) + ranks, shares * scale, ranks < TOP)
    places = tl.atomic_add(counts + chosen, 1, ranks < TOP, sem="relaxed")
    tl.store(pairs + chosen * tokens + places, token * TOP + ranks, ranks < TOP)

    share = 1.0
    if shared_gate is not None:
        at = tl.arange(0, HIDDEN_BLOCK)
        row = tl.load(x + token.to(tl.int64) * HIDDEN + at, at < HIDDEN, 0.0).to(tl.float32)
        share = 1 / (1 + tl.exp(-tl.sum(row * tl.load(shared_gate + at, at < HIDDEN, 0.0).to(tl.float32))))
    tl.store(weights + token * (TOP + 1) + TOP, share)


@triton.jit
def _in_best_groups(merits: tl.tensor, group: tl.tensor, member: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    first = tl.max(merits, 1)[:, None]
    holder = tl.min(tl.where(merits == first, member, member.shape[1]), 1)[:, None]
    left = first + tl.max(tl.where(member == holder, -float("inf"), merits), 1)[:, None]
    for _ in tl.static_range(COUNT):
        best = tl.min(tl.where(left == tl.max(left), group, group.shape[0]))
        left = tl.where(group == best, -float("inf"), left)
    return tl.where(left == -float("inf"), merits, -float("inf"))
