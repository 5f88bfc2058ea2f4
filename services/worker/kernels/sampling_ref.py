"""Sampling on the host. Everywhere, logits are [rows, vocabulary] and metadata [rows, SAMPLING_WORDS]."""

import numpy as np
import torch
from torch import Tensor

from .operands import IN_PROMPT, IS_STOP, ONE_OUTPUT, SAMPLING_ROW

HUGE = 1e38  # stands for an infinite logit, so that differences stay numbers
LEAST_ALLOWED = -HUGE / 2  # an allowed token outranks a masked one at any temperature
MIX_A, MIX_B = 0x7FEB352D, 0x846CA68B


def penalise(logits: Tensor, metadata: Tensor, history: Tensor) -> Tensor:
    """Apply penalties and the ban on stop tokens. history: [slot, vocabulary]. Returns float32 logits."""
    out = logits.to(torch.float32, copy=True)
    for row, own in zip(out.numpy(), _records(metadata), strict=True):
        if not own["penalised"]:
            continue
        entries = history[own["slot"]].numpy()
        counts = entries // ONE_OUTPUT
        seen = np.flatnonzero(counts | (entries & IN_PROMPT))
        with np.errstate(all="ignore"):
            x = np.where(row[seen] < 0, row[seen] * own["repetition"], row[seen] / own["repetition"])
        said = counts[seen].astype(np.float32)
        row[seen] = x - said * own["frequency"] - (said > 0) * own["presence"]
        if own["bans_stops"]:
            row[entries & IS_STOP != 0] = -np.inf
    return out


def mask(logits: Tensor, masks: Tensor, which: Tensor) -> Tensor:
    """Leave each row only the tokens whose bits are set in its mask. Returns float32 logits.

    masks: [masks, words], int32. which: [rows], int32, each row's mask; negative for none.
    """
    out = logits.to(torch.float32, copy=True)
    for row, index in zip(out.numpy(), which.tolist(), strict=True):
        if index >= 0:
            allowed = np.unpackbits(masks[index].numpy().view(np.uint8), count=len(row), bitorder="little")
            row[:] = np.where(allowed, np.fmax(row, LEAST_ALLOWED), -np.inf)
    return out


def thresholds(logits: Tensor, metadata: Tensor) -> Tensor:
    """The least logit that top-k, top-p and min-p leave in each row: [rows], float32. Ties stay together."""
    least = np.full(len(logits), -np.inf, np.float32)
    for index, own in enumerate(_records(metadata)):
        if not (own["top_k"] or own["top_p"] < 1 or own["min_p"]):
            continue
        ranked = np.sort(_numbers(logits[index]))[::-1]
        if own["top_k"]:
            least[index] = ranked[own["top_k"] - 1]
            ranked = ranked[ranked >= least[index]]
        with np.errstate(all="ignore"):
            if own["top_p"] < 1:
                mass = np.cumsum(np.exp((ranked - ranked[0]) / own["temperature"]), dtype=np.float64)
                least[index] = ranked[min(int((mass < own["top_p"] * mass[-1]).sum()), len(ranked) - 1)]
            if own["min_p"]:
                least[index] = max(least[index], ranked[0] + own["temperature"] * np.log(own["min_p"]))
    return torch.from_numpy(least)


def pick(
    logits: Tensor, metadata: Tensor, least: Tensor | None, last_tokens: Tensor, history: Tensor
) -> Tensor:
    """Draw a token for each row by Gumbel-max, among logits of at least `least` [rows]: [rows], int32.

    Rows that sample note their token in last_tokens [slot] and, if penalised, in history [slot, vocabulary].
    """
    tokens = torch.zeros(len(logits), dtype=torch.int32)
    for index, own in enumerate(_records(metadata)):
        if own["slot"] < 0:
            continue
        scores = x = _numbers(logits[index])
        if temperature := own["temperature"]:
            # The order of x / temperature + noise, with no factor above 1 that could overflow.
            scores = x / max(temperature, 1) + min(temperature, 1) * gumbel(own["key"], len(x))
        if least is not None:
            scores = np.where(x >= least[index].item(), scores, -np.inf)
        tokens[index] = last_tokens[own["slot"]] = token = int(scores.argmax())
        if own["penalised"]:
            history[own["slot"], token] += ONE_OUTPUT
    return tokens


def gumbel(key: np.ndarray, vocabulary: int) -> np.ndarray:
    """Noise for each token, from nothing but key ([2], uint32) and the token's id."""
    bits = _mix(_mix(np.arange(vocabulary, dtype=np.uint32) + key[0]) ^ key[1])
    uniform = np.minimum((bits.astype(np.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # Floats are dense near 0, and it is the smallest values that let a rare token win.
    return -np.log(-np.log1p(-uniform))


def _mix(bits: np.ndarray) -> np.ndarray:
    bits = (bits ^ (bits >> 16)) * np.uint32(MIX_A)
    bits = (bits ^ (bits >> 15)) * np.uint32(MIX_B)
    return bits ^ (bits >> 16)


def _numbers(logits: Tensor) -> np.ndarray:
    return logits.float().nan_to_num(-HUGE).clamp_(-HUGE, HUGE).numpy()


def _records(metadata: Tensor) -> np.ndarray:
    return metadata.numpy().view(SAMPLING_ROW)[:, 0]
