"""The `Controls` of a worker of several ranks. Each rank keeps its own part of whatever it is given."""

from collections.abc import Iterable, Iterator, Set
from concurrent.futures import wait
from functools import cached_property
from pathlib import Path
from typing import Any

from grpc import StatusCode

from kvbaton.errors import RequestError
from kvbaton.v1.admin_pb2 import Broadcast, SharedTensors, TensorPart

from ..protocol.controls import Staged
from .calls import Held, Where
from .processes import Processes, results


class _Staged:
    def __init__(self, processes: Processes, held: Held) -> None:
        def take(name: str) -> list[Any]:
            return processes.call(processes.everyone, Where.AT_ONCE, None, "take", held, name)

        self.held, self.complete, identities = held, all(take("complete")), set(take("identity"))
        if len(identities) > 1:
            raise RequestError(StatusCode.ABORTED, "the files changed while they were read", field="folder")
        self.identity: str = identities.pop()


class _Parts:
    def __init__(self, processes: Processes) -> None:
        self._processes, self._held = processes, _make(processes, None, "runner.controls.stage_parts")

    def add(self, part: TensorPart) -> None:
        self._processes.call(self._processes.everyone, Where.BESIDE, self._held, "add", part)

    def finish(self) -> Staged:
        return _Staged(self._processes, _make(self._processes, self._held, "finish"))


class GroupControls:
    def __init__(self, processes: Processes) -> None:
        self._processes = processes

    def compile_grammar(self, grammar: str, end_token_ids: list[int]) -> Any:
        return self._make("compile_grammar", grammar, end_token_ids)

    def make_processor(self, name: str, parameters: dict[str, Any]) -> Any:
        return self._make("make_processor", name, parameters)

    def stage_folder(self, folder: Path | None) -> Staged:
        return _Staged(self._processes, self._make("stage_folder", folder))

    def stage_parts(self) -> _Parts:
        return _Parts(self._processes)

    def stage_broadcast(self, broadcast: Broadcast, rank: int) -> Staged:
        """To a trainer, a worker is one rank."""
        parts = self.stage_parts()
        for part in self._from_first_rank("relay_broadcast", broadcast, rank):
            parts.add(part)
        return parts.finish()

    def stage_shared(self, shared: SharedTensors) -> Staged:
        return _Staged(self._processes, self._make("stage_shared", shared))

    def read_weights(self, name: str | None) -> Iterator[TensorPart]:
        known = {alias: stored for names in self._names for alias, stored in names.items()}
        if name is not None and name not in known:
            raise RequestError(StatusCode.NOT_FOUND, f"the model has no weight {name!r}", field="name")
        wanted = dict.fromkeys(known.values()) if name is None else [name]
        return (part for each in wanted for part in self._whole(each, known[each]))

    def load_adapter(self, place: int, folder: Path) -> None:
        self._call(Where.BESIDE, "load_adapter", place, folder)

    def apply(self, staged: Staged) -> None:
        assert isinstance(staged, _Staged)
        self._call(Where.LAUNCHER, "apply", staged.held)

    def set_released(self, tags: Set[str]) -> None:
        self._call(Where.LAUNCHER, "set_released", tags)

    @cached_property
    def _names(self) -> list[dict[str, str]]:
        return self._call(Where.BESIDE, "weight_names")

    def _whole(self, name: str, stored: str) -> Iterator[TensorPart]:
        holders = [rank for rank, names in enumerate(self._names) if stored in names]
        pieces = self._processes.call(holders, Where.BESIDE, None, "runner.controls.piece_of", stored)
        return self._from_first_rank("join_pieces", name, pieces)

    def _from_first_rank(self, method: str, *arguments: Any) -> Iterator[TensorPart]:
        parts = _make(self._processes, None, f"runner.controls.{method}", *arguments, ranks=[0])
        while (part := self._processes.call([0], Where.BESIDE, None, "take", parts)[0]) is not None:
            yield part

    def _call(self, where: Where, method: str, *arguments: Any) -> list[Any]:
        futures = self._processes.send(
            self._processes.everyone, where, None, f"runner.controls.{method}", *arguments
        )
        wait(futures)  # no rank may still be at it when the caller goes on
        return results(futures)

    def _make(self, method: str, *arguments: Any) -> Held:
        return _make(self._processes, None, f"runner.controls.{method}", *arguments)


def _make(
    processes: Processes,
    target: Held | None,
    method: str,
    *arguments: Any,
    ranks: Iterable[int] | None = None,
) -> Held:
    held, futures = processes.make(ranks or processes.everyone, Where.BESIDE, target, method, *arguments)
    results(futures)
    return held
