"""Fits a draft model to texts. Its matrices take orthogonalised steps, which need far less text than Adam's."""

import random
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .network import Draft
from .texts import Text

_RATE, _MOMENTUM, _DECAY = 0.012, 0.9, 0.1
_SHARPEN = 1.5  # draft tokens are checked against the target's choice, which is mostly its likeliest token
_BATCH = 8


def train(
    target: Any,
    texts: list[Text],
    vocabulary: int,
    epochs: int,
    report: Callable[[str], object] = lambda _: None,
) -> Draft:
    torch.manual_seed(0)
    outputs = torch.cat([text.tokens[text.prompt_length :] for text in texts])
    counts = outputs.bincount(minlength=target.config.vocab_size)
    draft_vocabulary = counts.argsort(descending=True, stable=True)[:vocabulary].sort().values
    sample = torch.cat([text.aux_states[text.prompt_length :] for text in texts[:: len(texts) // 64 + 1]])
    draft = Draft(target, draft_vocabulary, sample.float().square().mean(0).sqrt().clamp(min=1e-4))
    momenta = {weight: torch.zeros_like(weight) for weight in draft.parameters() if weight.ndim == 2}
    adam = torch.optim.Adam([gain for gain in draft.parameters() if gain.ndim == 1])
    rng = random.Random(0)
    order = [text for _ in range(epochs) for text in rng.sample(texts, len(texts))]
    for at in range(0, len(order), _BATCH):
        done = at / len(order)
        loss, right = _loss(draft, order[at : at + _BATCH], depth=1 + int(done > 0.5) + int(done > 0.85))
        draft.zero_grad()
        loss.backward()
        rate = _RATE * min(1, 0.1 + 50 * done, 1.5 * (1 - done))
        adam.param_groups[0]["lr"] = rate / 2
        adam.step()
        for weight, momentum in momenta.items():
            assert weight.grad is not None
            direction = weight.grad.lerp(momentum.lerp_(weight.grad, 1 - _MOMENTUM), _MOMENTUM)
            weight.data.mul_(1 - rate * _DECAY).sub_(_orthogonal(direction), alpha=rate)
        if at % (25 * _BATCH) == 0:
            report(f"{done:.0%} trained: {right:.0%} of first draft tokens are right in this batch")
    return draft


def _loss(draft: Draft, texts: list[Text], depth: int) -> tuple[Tensor, float]:
    tokens, aux_states, last = (
        pad_sequence(list(each), True) for each in zip(*(text[1:] for text in texts), strict=True)
    )
    starts, stops = torch.tensor([(text.prompt_length - 1, len(text.tokens)) for text in texts]).T[..., None]
    positions, losses, right = torch.arange(tokens.shape[1]), [], 0.0
    for ahead, states in enumerate(draft(aux_states.float(), tokens, depth)):
        counted = (positions >= starts) & (positions + ahead + 1 < stops)
        ours, theirs = states[counted], last.roll(-1 - ahead, 1)[counted].float()
        logits, wanted = ours @ draft.head.T, theirs @ draft.head.T
        losses.append(
            F.cross_entropy(logits, (wanted * _SHARPEN).softmax(1)) - F.cosine_similarity(ours, theirs).mean()
        )
        right = right or (logits.argmax(1) == wanted.argmax(1)).float().mean().item()
    return sum((loss * 0.6**ahead for ahead, loss in enumerate(losses)), torch.zeros(())), right


def _orthogonal(matrix: Tensor) -> Tensor:
    """Brings all singular values near 1, by a Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonal(matrix.T).T
    x = matrix / (matrix.norm() + 1e-9)
    for _ in range(4):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x
