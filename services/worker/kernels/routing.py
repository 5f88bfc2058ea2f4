"""The kernel that chooses each token's experts, and lists the tokens of each expert, in one pass."""

import triton
import triton.language as tl

from .elementwise import pairwise_sum
from .launch import await_inputs


@triton.jit
def routing_kernel(
    logits: tl.tensor, bias: tl.tensor, x: tl.tensor, shared_gate: tl.tensor,
    weights: tl.tensor, counts: tl.tensor, pairs: tl.tensor, listed: tl.tensor, scale: float,
    expert_scales: tl.tensor, LOGIT_SCALE: tl.constexpr,
    TOP: tl.constexpr, TOP_BLOCK: tl.constexpr, NORMALIZED: tl.constexpr,
    GROUPS: tl.constexpr, GROUPS_BLOCK: tl.constexpr, TOP_GROUPS: tl.constexpr,
    SIZE: tl.constexpr, SIZE_BLOCK: tl.constexpr, HIDDEN: tl.constexpr, HIDDEN_BLOCK: tl.constexpr,
    ALONE: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """One program: one token. Experts are laid out as [group, member].

    The counts must start at zero, unless the token is ALONE.
    """
    EXPERTS: tl.constexpr = GROUPS * SIZE
    token, tokens = tl.program_id(0), tl.num_programs(0)
    group, member = tl.arange(0, GROUPS_BLOCK)[:, None], tl.arange(0, SIZE_BLOCK)[None, :]
    real = (group < GROUPS) & (member < SIZE)
    expert = tl.where(real, group * SIZE + member, EXPERTS)
    await_inputs(EARLY)
    given = tl.load(logits + token * EXPERTS + expert, real, 0.0).to(tl.float32) * LOGIT_SCALE
    if bias is None:
        choice_scores = given
        scores = tl.where(real, tl.exp(given - tl.max(tl.where(real, given, -float("inf")))), 0.0)
        scores /= pairwise_sum(tl.reshape(scores, 1, GROUPS_BLOCK * SIZE_BLOCK))
    else:
        scores = tl.sigmoid(given)
        choice_scores = scores + tl.load(bias + expert, real, 0.0)
    # A padding token may be NaN, and must still choose distinct experts that exist.
    choice_scores = tl.where(real, tl.where(tl.abs(choice_scores) < 1e30, choice_scores, 0.0), -float("inf"))
    if GROUPS > 1:
        choice_scores = _in_best_groups(choice_scores, group, member, TOP_GROUPS)

    ranks = tl.arange(0, TOP_BLOCK)
    chosen, shares = tl.zeros([TOP_BLOCK], tl.int32), tl.zeros([TOP_BLOCK], tl.float32)
    taken = tl.zeros_like(expert)
    for rank in tl.static_range(TOP):
        best = tl.min(tl.where(choice_scores == tl.max(choice_scores), expert, EXPERTS))
        chosen = tl.where(ranks == rank, best, chosen)
        shares = tl.where(ranks == rank, tl.sum(tl.where(expert == best, scores, 0.0)), shares)
        choice_scores = tl.where(expert == best, -float("inf"), choice_scores)
        taken = tl.where(expert == best, 1, taken)
    if NORMALIZED:
        shares /= tl.sum(pairwise_sum(shares[None, :])) + 1e-20
    if expert_scales is not None:
        shares *= tl.load(expert_scales + chosen).to(tl.float32)
    tl.store(weights + token * (TOP + 1) + ranks, shares * scale, ranks < TOP)
    if ALONE:
        tl.store(counts + expert, taken, real)
        offsets = 0
    else:
        offsets = tl.atomic_add(counts + chosen, 1, ranks < TOP, sem="relaxed")
    tl.store(pairs + chosen * tokens + offsets, token * TOP + ranks, ranks < TOP)
    if listed is not None:
        tl.store(listed + token * TOP + ranks, chosen, ranks < TOP)

    share = 1.0
    if shared_gate is not None:
        at = tl.arange(0, HIDDEN_BLOCK)
        row = tl.load(x + token.to(tl.int64) * HIDDEN + at, at < HIDDEN, 0.0).to(tl.float32)
        share = 1 / (1 + tl.exp(-tl.sum(row * tl.load(shared_gate + at, at < HIDDEN, 0.0).to(tl.float32))))
    tl.store(weights + token * (TOP + 1) + TOP, share)


@triton.jit
def _in_best_groups(
    choice_scores: tl.tensor, group: tl.tensor, member: tl.tensor, COUNT: tl.constexpr
) -> tl.tensor:
    first = tl.max(choice_scores, 1)[:, None]
    holder = tl.min(tl.where(choice_scores == first, member, member.shape[1]), 1)[:, None]
    left = first + tl.max(tl.where(member == holder, -float("inf"), choice_scores), 1)[:, None]
    for _ in tl.static_range(COUNT):
        best = tl.min(tl.where(left == tl.max(left), group, group.shape[0]))
        left = tl.where(group == best, -float("inf"), left)
    return tl.where(left == -float("inf"), choice_scores, -float("inf"))
