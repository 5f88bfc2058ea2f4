"""A stand-in for the workers behind an API server, whose tokens a test or a benchmark supplies."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Sequence
from itertools import count, islice
from types import SimpleNamespace
from typing import Any

from kvbaton.cluster.desired_state import DesiredState
from kvbaton.tokenizer.admission.cost import OUTPUT_TOKEN_BYTES, POSITION_OVERHEAD_BYTES
from kvbaton.tokenizer.dispatch.recent_aborts import RecentAborts
from kvbaton.tokenizer.protocol.engine_request import EngineRequest, FinishReason
from kvbaton.tokenizer.protocol.logprobs import SequenceLogprobs
from kvbaton.v1.records_pb2 import ReadRequest, ReadResponse, WriteRequest, WriteResponse
from kvbaton.v1.scheduler_pb2 import Fleet, UsageReport
from kvbaton.v1.worker_pb2 import PositionLogprobs, RecalledOutput


class ScriptedStream:
    """A TokenStream that ends where a worker would: at a stop token, or at the request's length."""

    def __init__(self, engine_request: EngineRequest) -> None:
        self.request = engine_request
        self.finish_reason: FinishReason | None = None
        self.cached_tokens = self.retractions = 0
        self.weight_version, self.fingerprint = "0", "scripted/"
        self.token_ids: list[int] = []
        self.closed = False
        self.unread: list[int] = []
        self._finish: FinishReason | Exception | None = None
        self._wake = asyncio.Event()
        self.logprobs = SequenceLogprobs(
            engine_request.logprobs.first_position if engine_request.logprobs else 0
        )
        if engine_request.logprobs:
            self.logprobs.prompt = [
                self._logprobs_at(at)
                for at in range(engine_request.logprobs.first_position, len(engine_request.prompt))
            ]
        self.feed(engine_request.output)

    def _logprobs_at(self, position: int) -> bytes:
        """The logprob is minus the position, and the likeliest tokens are 100, 101 and so on."""
        assert self.request.logprobs
        top = range(self.request.logprobs.top)
        return PositionLogprobs(
            position=position,
            logprob=-position,
            top_ids=[100 + rank for rank in top],
            top_logprobs=[-rank / 4 for rank in top],
        ).SerializeToString()

    def feed(self, token_ids: Iterable[int]) -> None:
        for token in token_ids:
            if self._finish is None:
                self.unread.append(token)
                self.request.meter(OUTPUT_TOKEN_BYTES)
                position = len(self.request.prompt) + len(self.token_ids)
                if self.request.logprobs and position >= self.request.logprobs.first_position:
                    data = self.logprobs.output[position] = self._logprobs_at(position)
                    self.request.meter(POSITION_OVERHEAD_BYTES + len(data))
                self.token_ids.append(token)
                if token in self.request.sampling.stop_token_ids:
                    self._finish = "stop"
                elif len(self.token_ids) == self.request.max_tokens:
                    self._finish = "length"
        self._wake.set()

    def end(self, finish: FinishReason | Exception) -> None:
        self._finish = self._finish or finish
        self._wake.set()

    def close(self) -> None:
        self.closed = True
        self.end("abort")

    async def next(self) -> list[int]:
        while not self.unread and self._finish is None:
            self._wake.clear()
            await self._wake.wait()
        tokens, self.unread = self.unread, []
        if not isinstance(self._finish, Exception):
            self.finish_reason = self._finish
        elif not tokens:
            raise self._finish
        return tokens


class MemoryRecords:
    """Stands in for the metadata store's `Records`. Nothing expires."""

    def __init__(self) -> None:
        self._records: dict[str, ReadResponse] = {}
        self._versions = count(1)

    async def read(self, request: ReadRequest) -> ReadResponse:
        record = self._records.get(request.key, ReadResponse())
        names = [name for name in request.names or record.fields if name in record.fields]
        return ReadResponse(version=record.version, fields={name: record.fields[name] for name in names})

    async def write(self, request: WriteRequest) -> WriteResponse:
        record = self._records.get(request.key, ReadResponse())
        if record.version != request.version:
            return WriteResponse(written=False, version=record.version)
        if request.delete:
            self._records.pop(request.key, None)
            return WriteResponse(written=True)
        fields = {name: value for name, value in record.fields.items() if name not in request.remove}
        version = next(self._versions)
        self._records[request.key] = ReadResponse(version=version, fields=fields | dict(request.put))
        return WriteResponse(written=True, version=version)


class ScriptedEngine:
    """An EngineClient that plays `script` to each request, a token per loop iteration, and then waits to be fed."""

    def __init__(self, script: Iterable[int | Exception] = ()) -> None:
        self.fleet = Fleet(max_length=4096)
        self.script = list(script)
        self.streams: list[ScriptedStream] = []
        self.desired_state: Any = SimpleNamespace(contents=DesiredState(), refresh=lambda: asyncio.sleep(0))
        self.sessions: Any = None
        self.records: Any = MemoryRecords()
        self.recent_aborts = RecentAborts()
        self.on_abort: Callable[[str], bool] = lambda request_id: False
        self.on_usage: Callable[[UsageReport], None] = lambda report: None
        self.recalled = self.streams  # the streams whose tokens its workers have

    def submit_samples(self, samples: Sequence[EngineRequest]) -> list[ScriptedStream]:
        streams = [ScriptedStream(sample) for sample in samples]
        self.streams += streams
        for stream in streams:
            self._play(stream, islice(self.script, len(stream.token_ids), None))
        return streams

    async def abort_everywhere(self, request_id: str) -> bool:
        return False

    def share_usage(self, report: UsageReport) -> None:
        """There is no other API server."""

    async def recall(self, keys: Sequence[bytes]) -> AsyncGenerator[RecalledOutput, None]:
        for stream in self.recalled:
            if (key := stream.request.recall_key) in keys:
                yield RecalledOutput(key=key, token_ids=stream.token_ids, fingerprint=stream.fingerprint)

    def _play(self, stream: ScriptedStream, script: Iterator[int | Exception]) -> None:
        step = next(script, None)
        if isinstance(step, Exception):
            stream.end(step)
        elif step is not None and not stream.closed:
            stream.feed([step])
            asyncio.get_running_loop().call_soon(self._play, stream, script)

    async def stream(self, index: int = 0) -> ScriptedStream:
        """Wait for the request with this index to be submitted."""
        async with asyncio.timeout(10):
            while len(self.streams) <= index:
                await asyncio.sleep(0.002)
        return self.streams[index]

    @property
    def request(self) -> EngineRequest:
        return self.streams[-1].request
