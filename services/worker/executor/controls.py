"""The `Controls` of a worker with several ranks. Each rank keeps its own shard of whatever it is given."""

from collections.abc import Iterator, Set
from functools import cached_property
from pathlib import Path
from typing import Any

from kvbaton.v1.admin_pb2 import Broadcast, SharedTensors, TensorPart

from ..protocol.controls import Staged
from ..protocol.refusals import aborted, failed_precondition, unknown_weight
from .messages import Handle
from .processes import RankProcesses
from .rank_worker import RankWorker, StagedInfo


class _Staged:
    def __init__(self, handle: Handle, infos: list[StagedInfo]) -> None:
        if len({each.identity for each in infos}) > 1:
            raise aborted("the files changed while they were read, or differ between nodes", "folder")
        self.handle, self.complete, self.identity = (
            handle,
            all(each.complete for each in infos),
            infos[0].identity,
        )


class _Parts:
    def __init__(self, ranks: RankProcesses) -> None:
        self._ranks, self._handle = ranks, ranks.new_handle()
        ranks.collective_rpc(RankWorker.begin_parts, self._handle)

    def add(self, part: TensorPart) -> None:
        self._ranks.collective_rpc(RankWorker.add_part, self._handle, part)

    def finish(self) -> Staged:
        handle = self._ranks.new_handle()
        return _Staged(handle, self._ranks.collective_rpc(RankWorker.finish_parts, handle, self._handle))


class MultiprocessControls:
    """Passes each call to all ranks. Grammars and plug-ins stay there, and the caller gets a handle."""

    def __init__(self, ranks: RankProcesses, nodes: int) -> None:
        self._ranks, self._nodes = ranks, nodes

    def compile_grammar(self, grammar: str, end_token_ids: list[int], prefix: tuple[int, ...] = ()) -> Any:
        handle = self._ranks.new_handle()
        self._ranks.collective_rpc(RankWorker.compile_grammar, handle, grammar, end_token_ids, prefix)
        return handle

    def make_processor(self, name: str, parameters: dict[str, Any]) -> Any:
        handle = self._ranks.new_handle()
        self._ranks.collective_rpc(RankWorker.make_processor, handle, name, parameters)
        return handle

    def stage_folder(self, folder: Path | None, source: str = "") -> Staged:
        handle = self._ranks.new_handle()
        return _Staged(handle, self._ranks.collective_rpc(RankWorker.stage_folder, handle, folder, source))

    def stage_shared(self, shared: SharedTensors) -> Staged:
        if self._nodes > 1:
            message = "CUDA IPC cannot reach a worker's other nodes; broadcast the weights, or send them"
            raise failed_precondition(message, "shared")
        handle = self._ranks.new_handle()
        return _Staged(handle, self._ranks.collective_rpc(RankWorker.stage_shared, handle, shared))

    def stage_parts(self) -> _Parts:
        return _Parts(self._ranks)

    def stage_broadcast(self, broadcast: Broadcast, rank: int) -> Staged:
        """To a trainer, a worker is one rank: our first receives the tensors, and we pass them to all."""
        parts, handle = self.stage_parts(), self._ranks.new_handle()
        self._ranks.submit(0, RankWorker.receive_broadcast, handle, broadcast, rank).result()
        for part in self._read_parts(handle):
            parts.add(part)
        return parts.finish()

    def read_weights(self, name: str | None) -> Iterator[TensorPart]:
        known = {alias: stored for names in self._names for alias, stored in names.items()}
        if name is not None and name not in known:
            raise unknown_weight(name)
        wanted = dict.fromkeys(known.values()) if name is None else [name]
        return (part for each in wanted for part in self._unsharded(each, known[each]))

    def load_adapter(self, slot: int, folder: Path, source: str = "") -> None:
        if len(set(self._ranks.collective_rpc(RankWorker.load_adapter, slot, folder, source))) > 1:
            raise aborted("the files changed while they were read, or differ between nodes", "source")

    def apply(self, staged: Staged) -> None:
        assert isinstance(staged, _Staged)
        self._ranks.collective_rpc(RankWorker.apply, staged.handle)

    def set_released(self, tags: Set[str]) -> None:
        self._ranks.collective_rpc(RankWorker.set_released, tags)

    @cached_property
    def _names(self) -> list[dict[str, str]]:
        return self._ranks.collective_rpc(RankWorker.weight_names)

    def _unsharded(self, name: str, stored: str) -> Iterator[TensorPart]:
        holders = [rank for rank, names in enumerate(self._names) if stored in names]
        shards, handle = [self._shard(rank, stored) for rank in holders], self._ranks.new_handle()
        self._ranks.submit(0, RankWorker.join_shards, handle, name, shards).result()
        return self._read_parts(handle)

    def _shard(self, rank: int, name: str) -> bytes:
        self._ranks.submit(rank, RankWorker.open_shard, handle := self._ranks.new_handle(), name).result()
        return b"".join(part.data for part in self._read_parts(handle, rank))

    def _read_parts(self, handle: Handle, rank: int = 0) -> Iterator[TensorPart]:
        while (part := self._ranks.submit(rank, RankWorker.next_part, handle).result()) is not None:
            yield part
