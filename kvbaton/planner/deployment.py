"""What is simulated: workers of one kind, their roles, the link between them, and the targets."""

from dataclasses import dataclass

from kvbaton.cluster.step_costs import StepCosts
from kvbaton.config.settings import EngineSettings, QueueSettings
from kvbaton.loadgen.goodput import Targets
from kvbaton.worker.batching.pacing import Pacing


@dataclass(frozen=True)
class WorkerSpec:
    """One worker, over all of its ranks."""

    costs: StepCosts
    kv_tokens: int  # in its pool
    token_bytes: float  # of KV
    context_length: int = 40960
    host_tokens: int = 0  # in its host cache
    host_speed: float = 50e9  # bytes a second from there
    tp: int = 1
    chunk_tokens: int = 8192
    max_running: int = EngineSettings.max_running
    reserve_tokens: int = EngineSettings.reserve_tokens

    @property
    def max_length(self) -> int:
        return min(self.context_length, self.kv_tokens)


@dataclass(frozen=True)
class Layout:
    """Workers by the role that they start in."""

    unified: int = 0
    prefill: int = 0
    decode: int = 0
    adaptive: bool = False  # otherwise roles are fixed, and every request is handed off

    @property
    def workers(self) -> int:
        return self.unified + self.prefill + self.decode

    @property
    def kind(self) -> str:
        return "adaptive" if self.adaptive else "split" if self.prefill else "unified"

    @property
    def settings(self) -> QueueSettings:
        return QueueSettings() if self.adaptive else QueueSettings(handoff="always", adaptive_roles=False)


@dataclass(frozen=True)
class Deployment:
    worker: WorkerSpec
    layout: Layout
    targets: Targets
    link_speed: float  # bytes a second into a worker, and as many out of it

    @property
    def pacing(self) -> Pacing:
        tpot, ttft = (ms and ms / 1000 for ms in (self.targets.tpot_ms, self.targets.ttft_ms))
        return Pacing.from_costs(self.worker.costs, tpot, ttft)
