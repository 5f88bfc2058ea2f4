"""The places that hold adapters, and which tokens of a step use which."""

from pathlib import Path

import numpy as np
import torch
from grpc import StatusCode
from torch import Tensor

from kvbaton.errors import RequestError

from ..forward.input_batch import ALIGN, BatchShape, Rows
from ..kernels.device import staged
from ..kernels.operands import FEW_LORA_TOKENS, LORA_TILES, RANK_BLOCK, Groups, Lora, LoraTiles
from ..model_loader.config import Adaptable, Product
from ..model_loader.parameters import Parameters
from ..model_loader.safetensors_reader import Part
from ..protocol.scheduler_output import NewRequestData
from .peft import AdapterError, read_adapter


class LoraSlots:
    def __init__(
        self, places: int, most_rank: int, config: Adaptable, store: Parameters, slots: int, most_tokens: int
    ) -> None:
        self._places, self._most_rank, self._config, self._store = places, most_rank, config, store
        rank, each = most_rank + -most_rank % RANK_BLOCK, (places, len(config.own_layers))
        self._stacks = [  # a place is one block of each, so that few copies fill it
            Lora(
                store.allocate(*each, len(widths), rank, len(product.columns or range(product.inputs))),
                store.allocate(*each, rank, sum(widths)),
                store.allocate(*each, ALIGN, dtype=torch.int32).zero_(),
                widths,
            )
            for product, widths in zip(config.products, map(_widths, config.products), strict=True)
        ]
        self.loras = [
            [Lora(a[:, layer], b[:, layer], ranks[:, layer], widths) for a, b, ranks, widths in self._stacks]
            for layer in range(len(config.own_layers))
        ]
        self._of_slot = np.zeros(slots, np.int32)
        sizes = [
            self._sections(BatchShape(tokens, tokens, 0, 0))[1].stop
            for tokens in (FEW_LORA_TOKENS, most_tokens)
        ]
        self._buffer = torch.zeros(max(sizes), dtype=torch.int32, device=store.device)

    def load(self, place: int, folder: Path) -> None:
        if not 1 <= place <= self._places:
            raise RequestError(
                StatusCode.INVALID_ARGUMENT, f"--max-adapters {self._places} has no place {place}"
            )
        try:
            found = read_adapter(folder, self._config, self._most_rank, self._store.dtype)
        except AdapterError as error:
            raise RequestError(
                StatusCode.INVALID_ARGUMENT, f"the adapter cannot be used: {error}", field="source"
            ) from None
        for product, stacks in zip(self._config.products, self._stacks, strict=True):
            filled = a, b, ranks = [torch.zeros(stack.shape[1:], dtype=stack.dtype) for stack in stacks[:3]]
            for part, (projection, columns) in enumerate(
                zip(product.outputs, b.split(stacks.widths, 2), strict=True)
            ):
                for layer, index in enumerate(self._config.own_layers):
                    if pair := found.get((index, projection)):
                        pair = _own_part(product, projection, *pair)
                        ranks[layer, part] = rank = len(pair[0])
                        a[layer, part, :rank], columns[layer, :rank] = pair[0], pair[1].T
            for stack, values in zip(stacks[:3], filled, strict=True):
                with self._store.reach(stack) as target:
                    target[place - 1].copy_(values)

    def add_request(self, new_request: NewRequestData) -> None:
        self._of_slot[new_request.slot] = new_request.extras.adapter

    def used_by(self, rows: Rows) -> bool:
        return bool(self._of_slot[rows.slots].any())

    def upload(self, rows: Rows, shape: BatchShape) -> None:
        """Fill `groups(shape)`."""
        size, (of_places, of_order) = _tiles(shape).tokens, self._sections(shape)
        of_token = np.zeros(shape.tokens, np.int32)
        of_token[: rows.shape.tokens] = np.repeat(self._of_slot[rows.slots], rows.sizes)
        counts = np.bincount(of_token)
        tiles, padding = -(-counts // size), -counts % size
        words = np.full(of_order.stop, -1, np.int32)
        words[of_places][: tiles.sum()] = np.repeat(np.arange(len(counts)), tiles)
        cells = np.arange(shape.tokens) + np.repeat(padding.cumsum() - padding, counts)
        words[of_order][cells] = np.argsort(of_token, kind="stable")
        self._buffer[: len(words)].copy_(staged(words, self._store.device), non_blocking=True)

    def groups(self, shape: BatchShape) -> Groups:
        places, order = (self._buffer[section] for section in self._sections(shape))
        return Groups(places, order.view(len(places), -1), _tiles(shape))

    def _sections(self, shape: BatchShape) -> tuple[slice, slice]:
        size = _tiles(shape).tokens
        count = shape.tokens // size + min(self._places, shape.rows) + 1  # each group may end in a part tile
        start = count + -count % ALIGN
        return slice(0, count), slice(start, start + count * size)


def _widths(product: Product) -> tuple[int, ...]:
    rows = product.rows or {}
    return tuple(
        sum(map(len, rows[name])) if name in rows else size for name, size in product.outputs.items()
    )


def _own_part(product: Product, projection: str, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    if product.columns:
        a = Part(a.shape, 1, (product.columns,)).of(a)
    return a, Part(b.shape, 0, product.rows[projection]).of(b) if product.rows else b


def _tiles(shape: BatchShape) -> LoraTiles:
    return LORA_TILES["few" if shape.tokens <= FEW_LORA_TOKENS else "many"]
