"""The interface between the frontend, which deals in text, and dispatch, which deals in tokens and workers."""

from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Protocol

from kvbaton.cluster.desired_state import DesiredStateClient
from kvbaton.cluster.records_client import Records
from kvbaton.v1.scheduler_pb2 import Fleet, UsageReport
from kvbaton.v1.worker_pb2 import RecalledOutput

from ..protocol.engine_request import EngineRequest, TokenStream
from ..sessions.keeper import Sessions
from .recent_aborts import RecentAborts


class EngineClient(Protocol):
    """Runs engine requests, and knows the state of the fleet."""

    fleet: Fleet  # replaced on each update; max_length is 0 while no request can be served
    desired_state: DesiredStateClient
    sessions: Sessions
    records: Records  # its calls wait out an outage of the metadata store
    recent_aborts: RecentAborts
    on_abort: Callable[[str], bool]  # ends this API server's requests with an id, and says whether it had any
    on_usage: Callable[[UsageReport], None]

    def submit_samples(self, samples: Sequence[EngineRequest]) -> Sequence[TokenStream]:
        """Start the `n` samples of one prompt, which share its KV cache. Returns a stream for each."""

    async def abort_everywhere(self, request_id: str) -> bool:
        """Have `on_abort` called in every API server. Returns whether any had the request."""

    def share_usage(self, report: UsageReport) -> None:
        """Have `on_usage` called in every other API server that can be reached."""

    def recall(self, keys: Sequence[bytes]) -> AsyncGenerator[RecalledOutput, None]:
        """What the workers have under these `recall_key`s, as they answer."""
