"""A loaded model, as the rest of the worker sees it: with no tensor in sight, and as one however many ranks it has."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from .backends import Backend
from .batching.step import Step
from .cache.footprint import Footprint
from .controls import Controls
from .engine import Launched
from .handoff.transport import Shelf


@dataclass(frozen=True)
class Traits:
    footprint: Footprint
    pages: int  # of each replica, as is the next
    host_pages: int
    chunk_tokens: int
    context_length: int
    identity: dict[str, str]  # the fingerprint fields that tokenizers share
    fingerprint: dict[str, str]  # the others
    layers: int = 1
    generates: bool = True
    encoder: bool = False
    backends: dict[str, Backend] = field(default_factory=dict)


@dataclass(frozen=True)
class Model:
    traits: Traits
    launch: Callable[[list[Step]], Sequence[Launched]]  # one step for each replica
    thread: ThreadPoolExecutor  # `launch` is called on this one only
    shelves: list[Shelf]  # by rank
    controls: Controls
    close: Callable[[], object] = lambda: None
