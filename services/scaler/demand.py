"""What the fleet is asked to do, as the numbers that autoscalers and scale-down go by. No I/O and no clock."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from kvbaton.v1.mesh_pb2 import (
    ROLE_PREFILL,
    WORKER_STATE_PAUSED,
    WORKER_STATE_RELEASED,
    WORKER_STATE_UPDATING,
    Member,
)
from kvbaton.v1.scheduler_pb2 import ListMembersResponse

from .sizing import Snapshot, deployed_role

PROMPT_TOKENS = "kvbaton_demand_prompt_tokens"
KV_PERCENT = "kvbaton_demand_kv_percent"
WAITING_REQUESTS = "kvbaton_demand_waiting_requests"
OPEN_STREAMS = "kvbaton_demand_open_streams"
WORKERS = "kvbaton_demand_workers"
PREFILL_WORKERS = "kvbaton_demand_prefill_workers"
DECODE_WORKERS = "kvbaton_demand_decode_workers"
ACTIVE = "kvbaton_demand_active"
# Each is a total for the release, so an autoscaler divides it by its target for one pod.
SIGNALS = {
    PROMPT_TOKENS: "Prompt tokens that wait to be computed, on workers or in a scheduler",
    KV_PERCENT: "KV that requests hold or wait for, in percent of one generating worker's pool",
    WAITING_REQUESTS: "Requests that are not running yet, on generating workers or in a scheduler",
    OPEN_STREAMS: "Requests that tokenizers have open",
    WORKERS: "Workers that the latency targets need",
    PREFILL_WORKERS: "Those of them to deploy as prefill workers",
    DECODE_WORKERS: "Those of them to deploy as decode workers",
    ACTIVE: "Above 0 while the workers are in use, or a request waits for one",
}
_ADMINISTERED = (WORKER_STATE_PAUSED, WORKER_STATE_UPDATING, WORKER_STATE_RELEASED)


def newest_members(answers: Iterable[ListMembersResponse]) -> list[Member]:
    """Every scheduler lists every worker."""
    members = sorted((member for answer in answers for member in answer.members), key=lambda each: each.beat)
    return list({member.peer.incarnation: member for member in members}.values())


def snapshot(answers: Sequence[ListMembersResponse]) -> Snapshot:
    queued = sum(answer.queued for answer in answers)
    return Snapshot(newest_members(answers), queued, sum(answer.queued_tokens for answer in answers))


def in_use(members: Iterable[Member]) -> bool:
    """A trainer that has paused its workers, or put them to sleep, will be back."""
    return any(each.load.running or each.load.waiting or each.state in _ADMINISTERED for each in members)


def worker_demand(fleet: Snapshot) -> dict[str, float]:
    """A draining worker counts: what it holds is on its way to the others."""
    members, queued, queued_tokens = fleet
    generating = [member for member in members if deployed_role(member) != ROLE_PREFILL]
    # Decode workers compute prompts when no prefill worker is left, and that too calls for one.
    prompt_tokens = sum(member.load.prefill_tokens for member in members)
    pools = [member.pages * member.page_size for member in generating]
    held = sum(member.load.pages_held / member.pages for member in generating)
    return {
        PROMPT_TOKENS: prompt_tokens + queued_tokens,
        KV_PERCENT: 100 * (held + (queued_tokens * len(pools) / sum(pools) if pools else 0)),
        WAITING_REQUESTS: sum(member.load.waiting for member in generating) + queued,
    }


def deletion_costs(members: Iterable[Member]) -> dict[str, int]:
    """By pod: the tokens that would have to move or be computed again."""
    tokens = Counter[str]()
    for member in members:
        tokens[member.peer.id.partition("/")[0]] += member.load.kv_tokens + member.load.prefill_tokens
    return {pod: _coarse(count) for pod, count in tokens.items()}


def _coarse(count: int) -> int:
    """Keep three binary digits, so that a cost is written only when the load has really changed."""
    dropped = max(0, count.bit_length() - 3)
    return min(count >> dropped << dropped, 2**31 - 1)


class Demand(Collector):
    """Means over the latest samples. An autoscaler looks every 15 s, and a queue of prompts comes and goes faster."""

    def __init__(self, release: str, samples: int) -> None:
        self.release = release
        self._samples = deque[dict[str, float]](maxlen=samples)

    def add(self, sample: dict[str, float]) -> None:
        self._samples.append(sample)

    def mean(self, signal: str) -> float | None:
        """None while nothing can be measured: a zero would scale the fleet down."""
        values = [sample[signal] for sample in list(self._samples) if signal in sample]
        return sum(values) / len(values) if values else None

    def describe(self) -> Iterator[GaugeMetricFamily]:
        """A scrape can ask by name only for what was described, and at first there is nothing to collect."""
        return (GaugeMetricFamily(signal, meaning) for signal, meaning in SIGNALS.items())

    def collect(self) -> Iterator[GaugeMetricFamily]:
        for signal, meaning in SIGNALS.items():
            if (value := self.mean(signal)) is not None:
                gauge = GaugeMetricFamily(signal, meaning, labels=["release"])
                gauge.add_metric([self.release], value)
                yield gauge
