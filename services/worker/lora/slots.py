"""The LoRA slots: device memory for each loaded adapter, and which tokens of a step use which slot."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from kvbaton.errors import InvalidOption

from ..distributed.weight_shard import WeightShard
from ..forward.input_batch import ALIGN, Rows
from ..kernels import invariance
from ..kernels.device import staged
from ..kernels.lora_operands import (
    FEW_LORA_TOKENS,
    LORA_TILINGS,
    MAX_MODULES,
    RANK_BLOCK,
    LoraBatch,
    LoraTiling,
    LoraWeights,
)
from ..kernels.operands import BatchShape
from ..layers.linear import ExpertLinear, Linear
from ..model_loader.parameters import Parameters
from ..protocol.refusals import invalid
from ..protocol.scheduler_output import NewRequestData
from .peft import Matrices, read_adapter
from .peft_config import AdapterError
from .targets import LoraTargets, stacked_projections, target_key


class LoraSlots:
    """Allocates every slot up front, and turns on LoRA in this rank's linear layers."""

    def __init__(
        self,
        count: int,
        targets: LoraTargets,
        linears: list[Linear | ExpertLinear],
        params: Parameters,
        sequences: int,
        most_tokens: int,
    ) -> None:
        self._count, self._targets, self._params = count, targets, params
        alike: dict[tuple[tuple[int, ...], ...], list[Linear | ExpertLinear]] = {}
        for linear in linears:
            if isinstance(linear, Linear) or targets.max_expert_rank:
                alike.setdefault(_slot_shapes(linear, targets), []).append(linear)
        # Layers of the same shapes share allocations, [slots, layers, ...], so that a few copies fill a slot.
        self._groups: list[tuple[list[Linear | ExpertLinear], list[Tensor]]] = []
        for (a_shape, b_shape, widths), group in alike.items():
            a, b = (params.allocate(count, len(group), *shape) for shape in (a_shape, b_shape))
            ranks = params.allocate(count, len(group), MAX_MODULES, dtype=torch.int32).zero_()
            self._groups.append((group, [a, b, ranks]))
            for at, linear in enumerate(group):
                linear.enable_lora(LoraWeights(a[:, at], b[:, at], ranks[:, at], widths))
        self.nbytes = sum(stack.nbytes for _, stacks in self._groups for stack in stacks)
        self._text_only = [False] * (count + 1)  # by LoRA slot
        self._slot_of_sequence = np.zeros(sequences, np.int32)
        largest = (BatchShape(tokens, tokens, 0, 0) for tokens in (FEW_LORA_TOKENS, most_tokens))
        words = max(self._sections(shape)[-1].stop for shape in largest)
        self._buffer = torch.zeros(words, dtype=torch.int32, device=params.device)

    def load(self, slot: int, folder: Path) -> None:
        """A refusal leaves the slot as it was."""
        if not 1 <= slot <= self._count:
            raise invalid(f"--max-adapters {self._count} has no LoRA slot {slot}")
        try:
            adapter, changes_tower = read_adapter(folder, self._targets, self._params.dtype)
        except AdapterError as error:
            raise invalid(f"the adapter cannot be used: {error}", "source") from None
        self._text_only[slot] = changes_tower
        for group, stacks in self._groups:
            if not any(key in adapter for linear in group for key in _keys(linear)):
                stacks = stacks[2:]  # with ranks of 0, A and B are never used
            on_host = [torch.zeros(stack.shape[1:], dtype=stack.dtype) for stack in stacks]
            for at, linear in enumerate(group if len(stacks) > 1 else ()):
                _fill(linear, adapter, *(each[at] for each in on_host))
            for stack, values in zip(stacks, on_host, strict=True):
                with self._params.access(stack) as target:
                    target[slot - 1].copy_(values)

    def add_request(self, request: NewRequestData) -> None:
        self._slot_of_sequence[request.slot] = request.extras.adapter
        if self._text_only[request.extras.adapter] and request.extras.images:
            problem = "the adapter changes the vision tower, which is not supported, so it takes only text"
            raise InvalidOption("model", problem)

    def used_by(self, rows: Rows) -> bool:
        """A step with adapters fuses fewer kernels, so with batch invariance every step counts as one."""
        return invariance.enabled() or bool(self._slot_of_sequence[rows.slots].any())

    def upload(self, rows: Rows, shape: BatchShape) -> None:
        """Sort the step's tokens by LoRA slot, and fill `batch(shape)`."""
        size, sections = _tiling(shape).tokens, self._sections(shape)
        words = np.full(sections[-1].stop, -1, np.int32)
        tile_slots, order, token_slots = (words[section] for section in sections)
        token_slots[: rows.shape.tokens] = np.repeat(self._slot_of_sequence[rows.slots], rows.sizes)
        token_slots[rows.shape.tokens :] = 0
        counts = np.bincount(token_slots)
        tiles, padding = -(-counts // size), -counts % size
        tile_slots[: tiles.sum()] = np.repeat(np.arange(len(counts)), tiles)
        cells = np.arange(shape.tokens) + np.repeat(padding.cumsum() - padding, counts)
        order[cells] = np.argsort(token_slots, kind="stable")
        self._buffer[: len(words)].copy_(staged(words, self._params.device), non_blocking=True)

    def batch(self, shape: BatchShape, *, copy: bool = False) -> LoraBatch:
        """Views of a buffer that the next step overwrites, or a `copy`."""
        sections = self._sections(shape)
        buffer = self._buffer[: sections[-1].stop].clone() if copy else self._buffer
        slots, order, token_slots = (buffer[section] for section in sections)
        return LoraBatch(slots, order.view(len(slots), -1), token_slots, _tiling(shape))

    def _sections(self, shape: BatchShape) -> tuple[slice, slice, slice]:
        size = _tiling(shape).tokens
        tiles = shape.tokens // size + min(self._count, shape.rows) + 1  # each slot may end in a partial tile
        start = tiles + -tiles % ALIGN
        end = start + tiles * size
        return slice(0, tiles), slice(start, end), slice(end, end + shape.tokens)


def _slot_shapes(linear: Linear | ExpertLinear, targets: LoraTargets) -> tuple[tuple[int, ...], ...]:
    """The shapes of a slot's A and B for this rank's shard of a layer, and the outputs of each of its modules."""
    if isinstance(linear, ExpertLinear):
        experts, outputs, inputs = linear.shard.shape
        rank = targets.max_expert_rank * len(stacked_projections(linear.name))
        return (experts, rank, inputs), (experts, rank, outputs), (outputs,)
    widths, (inputs, *_) = zip(*(shard.shape for shard in linear.modules.values()), strict=True)
    assert len(widths) <= MAX_MODULES
    rank = targets.max_rank + -targets.max_rank % RANK_BLOCK
    return (len(widths), rank, inputs), (rank, sum(widths)), widths


def _keys(linear: Linear | ExpertLinear) -> list[str]:
    return [target_key(name) for name in (linear.modules if isinstance(linear, Linear) else [linear.name])]


def _fill(
    linear: Linear | ExpertLinear, adapter: dict[str, Matrices], a: Tensor, b: Tensor, ranks: Tensor
) -> None:
    """Write this rank's shards of an adapter into one layer's zeroed `a`, `b` and `ranks`."""
    if isinstance(linear, ExpertLinear):
        if matrices := adapter.get(target_key(linear.name)):
            own_a, own_b = (linear.shard.of(each) for each in matrices)
            ranks[0] = rank = own_a.shape[1]
            a[:, :rank], b[:, :rank] = own_a, own_b.mT
        return
    columns = b.split([shard.shape[0] for shard in linear.modules.values()], 1)
    for module, (name, shard) in enumerate(linear.modules.items()):
        if matrices := adapter.get(target_key(name)):
            own_a, own_b = _shard_matrices(shard, *matrices)
            ranks[module] = rank = len(own_a)
            a[module, :rank], columns[module][:rank] = own_a, own_b.T


def _shard_matrices(shard: WeightShard, a: Tensor, b: Tensor) -> Matrices:
    """A row-parallel layer shards A by its inputs, and a column-parallel layer B by its outputs."""
    return (shard.of(a), b) if shard.dim else (a, shard.of(b))


def _tiling(shape: BatchShape) -> LoraTiling:
    return LORA_TILINGS["few" if shape.tokens <= FEW_LORA_TOKENS or invariance.enabled() else "many"]
