"""The seam between a worker's admin calls and its tensors.

Every call blocks. A bad value raises RequestError, which names it, and changes nothing.
"""

from collections.abc import Iterator, Set
from pathlib import Path
from typing import Any, Protocol

from kvbaton.v1.admin_pb2 import Broadcast, SharedTensors, TensorPart


class Staged(Protocol):
    """New weights, checked against the model and not yet in it. Dropping it frees what it holds."""

    complete: bool  # whether it has every weight
    identity: str  # of a checkpoint's files; empty for other sources


class Gatherer(Protocol):
    """Gathers tensors in host memory. Each is checked as soon as it is described."""

    def add(self, part: TensorPart) -> None: ...
    def finish(self) -> Staged: ...


class Controls(Protocol):
    """All that a worker asks of its ranks, other than steps and page transfers."""

    # These may run on any thread, beside steps.

    def compile_grammar(self, grammar: str, end_token_ids: list[int], prefix: tuple[int, ...] = ()) -> Any:
        """A value for `Sampling.grammar`."""

    def make_processor(self, name: str, parameters: dict[str, Any]) -> Any:
        """A value for `Sampling.processor`, from one that is installed. This may raise anything."""

    def stage_folder(self, folder: Path | None, source: str = "") -> Staged:
        """With None, the checkpoint that the worker started from. Its other nodes find the files by `source`."""

    def stage_parts(self) -> Gatherer: ...
    def stage_broadcast(self, broadcast: Broadcast, rank: int) -> Staged: ...
    def stage_shared(self, shared: SharedTensors) -> Staged: ...

    def read_weights(self, name: str | None) -> Iterator[TensorPart]:
        """One weight or all, in parts of a few MiB. It works while they are released too."""

    def load_adapter(self, slot: int, folder: Path, source: str = "") -> None:
        """`slot` is an unused LoRA slot, from 1. It works while the weights are released too."""

    # These run on the launcher's thread, with no step in flight.

    def apply(self, staged: Staged) -> None:
        """Works while the weights are released too. If it raises, the weights may be mixed."""

    def set_released(self, tags: Set[str]) -> None:
        """Free the memory of these tags, and allocate that of the others. The pool keeps its size, and may move."""
