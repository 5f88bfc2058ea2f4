"""Lets the model answer greedily, and keeps the hidden states that a draft model learns from."""

from collections.abc import Collection, Iterator
from itertools import groupby
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface


class Text(NamedTuple):
    """A prompt and its answer, with the target model's hidden states at each position."""

    prompt_length: int
    tokens: Tensor  # [positions]
    aux_states: Tensor  # [positions, 3 * hidden], the auxiliary hidden states
    last: Tensor  # [positions, hidden], what the head reads


def answer(
    model: Any, prompts: list[list[int]], length: int, ends: Collection[int], batch: int
) -> Iterator[Text]:
    """Only prompts of one length share a batch, so nothing is padded."""
    for _, alike in groupby(sorted(prompts, key=len), len):
        group = list(alike)
        for part in torch.tensor(group).tensor_split(-(-len(group) // batch)):
            for tokens, aux_states, last in zip(*_generate(model, part, length), strict=True):
                start = part.shape[1]
                stop = next(
                    (at + 1 for at in range(start, len(tokens)) if int(tokens[at]) in ends), len(tokens)
                )
                yield Text(start, tokens[:stop].clone(), aux_states[:stop].clone(), last[:stop].clone())


@torch.no_grad()
def _generate(model: Any, fed: Tensor, length: int) -> list[Tensor]:
    depth, steps, at = model.config.num_hidden_layers, [], 0
    usual, cache = model.config._attn_implementation, _Cache(fed.shape[1] + length)
    AttentionInterface.register("in_place", cache.attend)
    model.set_attn_implementation("in_place")
    for _ in range(length + 1):
        cache.positions = slice(at, at := at + fed.shape[1])
        positions = torch.arange(at)[None, cache.positions]
        out = model(fed, position_ids=positions, use_cache=False, output_hidden_states=True, logits_to_keep=1)
        aux_states = torch.cat([out.hidden_states[layer] for layer in (2, depth // 2, depth - 3)], 2)
        steps.append((fed, aux_states.bfloat16(), out.hidden_states[-1].bfloat16()))
        fed = out.logits.argmax(2)
    model.set_attn_implementation(usual)
    return [torch.cat(each, 1) for each in zip(*steps, strict=True)]


class _Cache:
    """The caches of `transformers` copy all keys and values in every step, which would be most of the time."""

    def __init__(self, length: int) -> None:
        self.positions, self._length = slice(0), length
        self._layers: dict[int, Tensor] = {}

    def attend(
        self, layer: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any
    ) -> tuple[Tensor, None]:
        texts, heads, count, dim = key.shape
        if self.positions.start == 0:
            self._layers[layer.layer_idx] = key.new_empty(2, texts, heads, self._length, dim)
        both = self._layers[layer.layer_idx]
        both[:, :, :, self.positions] = torch.stack([key, value])
        if count > 1:
            found = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
            return found.transpose(1, 2), None
        keys, values = both[:, :, :, : self.positions.stop]
        found = F.scaled_dot_product_attention(query.reshape(texts, heads, -1, dim), keys, values)
        return found.reshape(texts, 1, -1, dim), None
