"""What a worker's admin calls do to its tensors."""

import pickle
from collections.abc import Callable, Iterator, Set
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save

from kvbaton.checkpoint.checkpoint import Checkpoint
from kvbaton.config.settings import WorkerSettings
from kvbaton.v1.admin_pb2 import Broadcast, SharedTensors, TensorPart
from kvbaton.weight_sync.tensor_parts import describe, part_bytes, part_starts

from ..lora.slots import LoraSlots
from ..model_loader.parameters import Parameters
from ..protocol.controls import Staged
from ..protocol.refusals import failed_precondition, invalid, unknown_weight
from ..protocol.scheduler_output import Processor
from ..sampling.plugins import installed
from ..structured_output.grammar import Grammars
from ..weights import sources
from ..weights.sleep import SleepMode
from ..weights.staging import GatheredParts, StagedWeights, local_shards, stage


class ModelControls:
    """The `Controls` of a runner."""

    def __init__(
        self,
        settings: WorkerSettings,
        checkpoint: Checkpoint,
        params: Parameters,
        sleep_mode: SleepMode,
        grammars: Grammars | None,
        adapters: LoraSlots | None,
        on_update: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_update` drops what was computed with the earlier weights."""
        self._on_update = on_update
        self._settings, self._checkpoint, self._params = settings, checkpoint, params
        self._sleep_mode, self._grammars, self._adapters = sleep_mode, grammars, adapters
        # Reads on a stream of their own do not wait for queued steps.
        self._stream = torch.cuda.Stream(params.device) if params.device.type == "cuda" else None

    def prepare_grammars(self) -> None:
        if self._grammars:
            self._grammars.prepare()

    def compile_grammar(self, grammar: str, end_token_ids: list[int], prefix: tuple[int, ...] = ()) -> Any:
        if not self._grammars:
            raise invalid("an encoder generates nothing, so it takes no grammar", "grammar")
        return self._grammars.compile(grammar, end_token_ids, prefix)

    def make_processor(self, name: str, parameters: dict[str, Any]) -> Processor:
        return installed()[name](**parameters)

    def stage_folder(self, folder: Path | None, source: str = "") -> Staged:
        served = self._checkpoint
        return sources.from_folder(
            self._params, served, self._settings.config_override, folder or served.folder
        )

    def stage_parts(self) -> GatheredParts:
        return GatheredParts(self._params)

    def stage_broadcast(self, broadcast: Broadcast, rank: int) -> Staged:
        return stage(self._params, local_shards(self._params, sources.receive(self._params, broadcast, rank)))

    def stage_shared(self, shared: SharedTensors) -> Staged:
        return sources.from_shared(self._params, shared)

    def read_weights(self, name: str | None) -> Iterator[TensorPart]:
        if name is not None and self._params.tied.get(name, name) not in self._params.named:
            raise unknown_weight(name)
        return (
            part for each in (self._params.named if name is None else [name]) for part in self._parts(each)
        )

    def load_adapter(self, slot: int, folder: Path, source: str = "") -> None:
        if not self._adapters:
            raise failed_precondition("adapters are off: --max-adapters is 0")
        self._adapters.load(slot, folder)

    def apply(self, staged: Staged) -> None:
        assert isinstance(staged, StagedWeights)
        with self._params.lock:
            for name, tensor in staged.tensors.items():
                with self._params.access(self._params.named[name]) as target:
                    target.copy_(tensor)
            self._params.pack()
            self._on_update()
            if self._stream:  # the sender may change or free shared tensors once this returns
                torch.cuda.synchronize(self._params.device)
        staged.check_unchanged()

    def set_released(self, tags: Set[str]) -> None:
        self._sleep_mode.set_released(tags)

    # The rest is for a worker of several ranks, whose leader passes the results from rank to rank.

    def relay_broadcast(self, broadcast: Broadcast, rank: int) -> Iterator[TensorPart]:
        tensors = sources.receive(self._params, broadcast, rank)
        return (part for name in list(tensors) for part in _in_parts(name, tensors.pop(name)))

    def weight_names(self) -> dict[str, str]:
        """The weights that this rank has a shard of: each one's own name, by that name and by its tied aliases."""
        tied = {alias: name for alias, name in self._params.tied.items() if name in self._params.named}
        return {name: name for name in self._params.named} | tied

    def weight_shard(self, name: str) -> bytes:
        beside_steps = torch.cuda.stream(self._stream) if self._stream else nullcontext()
        with self._params.access(self._params.named[name]) as own, beside_steps:
            data = save({"": own.to("cpu", copy=True)})  # pickle cannot take FP8
        return pickle.dumps((self._params.shards.get(name), data))

    def join_shards(self, name: str, shards: list[bytes]) -> Iterator[TensorPart]:
        parts = [(part, load(data)[""]) for part, data in map(pickle.loads, shards)]
        first, whole = parts[0]
        if first:
            whole = whole.new_empty(first.whole)
            for part, own in parts:
                part.into(whole, own)
        return _in_parts(name, self._params.swapped(name, whole).contiguous())

    def _parts(self, name: str) -> Iterator[TensorPart]:
        weight = self._params.swapped(name, self._params.named[self._params.tied.get(name, name)])
        for start in part_starts(weight):
            beside_steps = torch.cuda.stream(self._stream) if self._stream else nullcontext()
            with self._params.access(weight) as source, beside_steps:
                data = part_bytes(source.contiguous(), start)
            yield TensorPart(info=None if start else describe(name, weight), data=data)


def _in_parts(name: str, tensor: torch.Tensor) -> Iterator[TensorPart]:
    for start in part_starts(tensor):
        yield TensorPart(info=None if start else describe(name, tensor), data=part_bytes(tensor, start))
