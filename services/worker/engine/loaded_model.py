"""A loaded model, as the rest of the worker sees it: without tensors, and as one object however many ranks it has."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from kvbaton.cluster.step_costs import StepCosts

from ..backends import Backend
from ..kv_transfer.transport import RankPool
from ..kvcache.reshard import PageLayout
from ..kvcache.spec import KVCacheSpec
from ..protocol.controls import Controls
from ..protocol.scheduler_output import SchedulerOutput
from ..protocol.tower import TowerSpec
from .engine import Launched


@dataclass(frozen=True)
class ModelInfo:
    """What scheduling and registration need to know about a loaded model."""

    kv_spec: KVCacheSpec
    pages: int  # of each DP rank, as is the next
    host_pages: int  # once all are pinned
    chunk_tokens: int
    context_length: int
    identity: dict[str, str]  # the fingerprint fields that API servers share
    fingerprint: dict[str, str]  # the others
    layers: int = 1
    generates: bool = True
    encoder: bool = False
    backends: dict[str, Backend] = field(default_factory=dict)
    gpu: bool = False
    step_costs: StepCosts | None = None
    tower: TowerSpec | None = None
    unsharded: PageLayout | None = None  # needed only with several TP or PP ranks


@dataclass(frozen=True)
class LoadedModel:
    """The handles through which a worker uses its ranks."""

    model_info: ModelInfo
    launch: Callable[[list[SchedulerOutput]], Sequence[Launched]]  # one step for each DP rank
    thread: ThreadPoolExecutor  # `launch` is called on this one only
    rank_pools: list[RankPool]  # by rank
    controls: Controls
    close: Callable[[], object] = lambda: None
