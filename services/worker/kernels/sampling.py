"""Penalties, grammars' masks, and the draw of a token by Gumbel-max."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import operands, sampling_ref
from .sampling_inputs import (
    BANS_STOPS,
    FREQUENCY,
    KEY,
    PENALISED,
    PRESENCE,
    REPETITION,
    SLOT,
    TEMPERATURE,
    load_logits,
    number,
    word,
)

_IN_PROMPT, _IS_STOP, _ONE_OUTPUT = map(
    tl.constexpr, (operands.IN_PROMPT, operands.IS_STOP, operands.ONE_OUTPUT)
)
_MIX_A, _MIX_B = tl.constexpr(sampling_ref.MIX_A), tl.constexpr(sampling_ref.MIX_B)
_LEAST_ALLOWED = tl.constexpr(sampling_ref.LEAST_ALLOWED)
_BLOCK = 2048


def penalise(logits: Tensor, metadata: Tensor, history: Tensor) -> Tensor:
    rows, vocabulary = logits.shape
    out = torch.empty_like(logits, dtype=torch.float32)
    _penalise[(triton.cdiv(vocabulary, _BLOCK), rows)](logits, metadata, history, out, vocabulary, _BLOCK)
    return out


def mask(logits: Tensor, masks: Tensor, which: Tensor) -> Tensor:
    rows, vocabulary = logits.shape
    out = torch.empty_like(logits, dtype=torch.float32)
    _mask[(triton.cdiv(vocabulary, _BLOCK), rows)](
        logits, masks, which, out, masks.shape[1], vocabulary, _BLOCK
    )
    return out


def pick(
    logits: Tensor, metadata: Tensor, least: Tensor | None, last_tokens: Tensor, history: Tensor
) -> Tensor:
    rows, vocabulary = logits.shape
    blocks = triton.cdiv(vocabulary, _BLOCK)
    scores = logits.new_empty(rows, blocks, dtype=torch.float32)
    winners, tokens = metadata.new_empty(rows, blocks), metadata.new_empty(rows)
    _best_of_block[(blocks, rows)](logits, metadata, least, scores, winners, vocabulary, _BLOCK)
    _best_of_row[(rows,)](
        scores,
        winners,
        metadata,
        tokens,
        last_tokens,
        history,
        vocabulary,
        blocks,
        triton.next_power_of_2(blocks),
    )
    return tokens


@triton.jit
def _penalise(
    logits: tl.tensor, metadata: tl.tensor, history: tl.tensor, out: tl.tensor,
    VOCABULARY: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, ids = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(logits + row * VOCABULARY + ids, ids < VOCABULARY).to(tl.float32)
    if word(metadata, row, PENALISED) != 0:
        entries = tl.load(
            history + word(metadata, row, SLOT).to(tl.int64) * VOCABULARY + ids, ids < VOCABULARY, 0
        )
        said, repetition = (entries // _ONE_OUTPUT).to(tl.float32), number(metadata, row, REPETITION)
        seen = (said > 0) | (entries & _IN_PROMPT != 0)
        x = tl.where(seen, tl.where(x < 0, x * repetition, x / repetition), x)
        x = (
            x
            - said * number(metadata, row, FREQUENCY)
            - tl.where(said > 0, number(metadata, row, PRESENCE), 0.0)
        )
        x = tl.where((entries & _IS_STOP != 0) & (word(metadata, row, BANS_STOPS) != 0), -float("inf"), x)
    tl.store(out + row * VOCABULARY + ids, x, ids < VOCABULARY)


@triton.jit(do_not_specialize=["words"])
def _mask(
    logits: tl.tensor, masks: tl.tensor, which: tl.tensor, out: tl.tensor, words: int,
    VOCABULARY: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, ids = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(logits + row * VOCABULARY + ids, ids < VOCABULARY).to(tl.float32)
    index = tl.load(which + row)
    if index >= 0:
        bits = tl.load(masks + index * words + (ids >> 5), ids < VOCABULARY, 0)
        x = tl.where(
            (bits >> (ids & 31)) & 1 != 0, tl.where(x > _LEAST_ALLOWED, x, _LEAST_ALLOWED), -float("inf")
        )
    tl.store(out + row * VOCABULARY + ids, x, ids < VOCABULARY)


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * _MIX_A
    bits = (bits ^ (bits >> 15)) * _MIX_B
    return bits ^ (bits >> 16)


@triton.jit
def _gumbel(ids: tl.tensor, low_key: tl.tensor, high_key: tl.tensor) -> tl.tensor:
    bits = _mix(_mix(ids.to(tl.uint32) + low_key.to(tl.uint32)) ^ high_key.to(tl.uint32))
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # -log(1 - u), by its series where 1 - u would round u away.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5)))))
    return -tl.log(tl.where(u < 1 / 16, series, -tl.log(1 - u)))


@triton.jit
def _best_of_block(
    logits: tl.tensor, metadata: tl.tensor, least: tl.tensor, scores: tl.tensor, winners: tl.tensor,
    VOCABULARY: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    block, row = tl.program_id(0), tl.program_id(1).to(tl.int64)
    ids = block * BLOCK + tl.arange(0, BLOCK)
    x = load_logits(logits + row * VOCABULARY, ids, VOCABULARY)
    score, temperature = x, number(metadata, row, TEMPERATURE)
    if temperature > 0:
        noise = _gumbel(ids, word(metadata, row, KEY), word(metadata, row, KEY + 1))
        score = tl.fma(tl.minimum(temperature, 1.0), noise, x / tl.maximum(temperature, 1.0))
    if least is not None:
        score = tl.where(x >= tl.load(least + row), score, -float("inf"))
    best = tl.max(score)
    tl.store(scores + row * tl.num_programs(0) + block, best)
    tl.store(winners + row * tl.num_programs(0) + block, tl.min(tl.where(score == best, ids, VOCABULARY - 1)))


@triton.jit
def _best_of_row(
    scores: tl.tensor, winners: tl.tensor, metadata: tl.tensor, tokens: tl.tensor, last_tokens: tl.tensor,
    history: tl.tensor, VOCABULARY: tl.constexpr, BLOCKS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    row, blocks = tl.program_id(0), tl.arange(0, WIDTH)
    score = tl.load(scores + row * BLOCKS + blocks, blocks < BLOCKS, -float("inf"))
    winner = tl.load(winners + row * BLOCKS + blocks, blocks < BLOCKS, VOCABULARY - 1)
    token = tl.min(tl.where(score == tl.max(score), winner, VOCABULARY - 1))
    slot = word(metadata, row, SLOT).to(tl.int64)
    tl.store(tokens + row, token)
    tl.store(last_tokens + slot, token, slot >= 0)
    if word(metadata, row, PENALISED) != 0:
        tl.atomic_add(history + slot * VOCABULARY + token, _ONE_OUTPUT, sem="relaxed")
