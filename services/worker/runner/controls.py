"""What a worker's admin calls do to its tensors."""

from collections.abc import Iterator, Set
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from grpc import StatusCode

from kvbaton.checkpoint import Checkpoint
from kvbaton.errors import RequestError
from kvbaton.settings import WorkerSettings
from kvbaton.tensor_parts import describe, part_bytes, part_starts
from kvbaton.v1.admin_pb2 import Broadcast, SharedTensors, TensorPart

from ..controls import Staged
from ..models.store import Store
from . import sources
from .adapters import Adapters
from .grammars import Grammars
from .residency import Residency
from .staging import GatheredParts, StagedWeights, refusal


class ModelControls:
    """The `Controls` of a runner."""

    def __init__(
        self,
        settings: WorkerSettings,
        checkpoint: Checkpoint,
        store: Store,
        residency: Residency,
        grammars: Grammars | None,
        adapters: Adapters | None,
    ) -> None:
        self._settings, self._checkpoint, self._store = settings, checkpoint, store
        self._residency, self._grammars, self._adapters = residency, grammars, adapters
        # Reads on a stream of their own do not wait for queued steps.
        self._stream = torch.cuda.Stream(store.device) if store.device.type == "cuda" else None

    def compile_grammar(self, grammar: str, end_token_ids: list[int]) -> Any:
        if not self._grammars:
            raise refusal("an encoder generates nothing, so it takes no grammar", "grammar")
        return self._grammars.compile(grammar, end_token_ids)

    def stage_folder(self, folder: Path | None) -> Staged:
        served = self._checkpoint
        return sources.from_folder(
            self._store, served, self._settings.config_override, folder or served.folder
        )

    def stage_parts(self) -> GatheredParts:
        return GatheredParts(self._store)

    def stage_broadcast(self, broadcast: Broadcast, rank: int) -> Staged:
        return sources.from_broadcast(self._store, broadcast, rank)

    def stage_shared(self, shared: SharedTensors) -> Staged:
        return sources.from_shared(self._store, shared)

    def read_weights(self, name: str | None) -> Iterator[TensorPart]:
        if name is not None and self._store.tied.get(name, name) not in self._store.named:
            raise RequestError(StatusCode.NOT_FOUND, f"the model has no weight {name!r}", field="name")
        return (
            part for each in (self._store.named if name is None else [name]) for part in self._parts(each)
        )

    def load_adapter(self, place: int, folder: Path) -> None:
        if not self._adapters:
            raise RequestError(StatusCode.FAILED_PRECONDITION, "adapters are off: --max-adapters is 0")
        self._adapters.load(place, folder)

    def apply(self, staged: Staged) -> None:
        assert isinstance(staged, StagedWeights)
        with self._store.lock:
            for name, tensor in staged.tensors.items():
                with self._store.reach(self._store.named[name]) as target:
                    target.copy_(tensor)
            if self._stream:  # the sender may change or free shared tensors once this returns
                torch.cuda.synchronize(self._store.device)
        staged.check_unchanged()

    def set_released(self, tags: Set[str]) -> None:
        self._residency.set_released(tags)

    def _parts(self, name: str) -> Iterator[TensorPart]:
        weight = self._store.named[self._store.tied.get(name, name)]
        for start in part_starts(weight):
            beside_steps = torch.cuda.stream(self._stream) if self._stream else nullcontext()
            with self._store.reach(weight) as source, beside_steps:
                data = part_bytes(source, start)
            yield TensorPart(info=None if start else describe(name, weight), data=data)
