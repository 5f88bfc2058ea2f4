"""Merges the outputs of all sequences of one API call: a batch of prompts, each with `n` samples."""

import asyncio

from ..admission.budget import Account
from ..admission.cost import POSITION_OVERHEAD_BYTES
from .delta import Delta, DeltaAccumulator, SequenceState
from .processor import OutputProcessor


class CallOutputs:
    """Iterate for all sequences' deltas as they come, or await `collect`. One failure fails the call."""

    def __init__(self, account: Account) -> None:
        self.processors: list[OutputProcessor] = []
        self._account = account
        self._finished = 0
        self._readers: list[asyncio.Task[None]] = []

    @property
    def sequences(self) -> list[SequenceState]:
        return [processor.sequence for processor in self.processors]

    @property
    def finished(self) -> bool:
        return self._finished == len(self.processors)

    def __aiter__(self) -> "CallOutputs":
        return self

    async def __anext__(self) -> Delta:
        if self.finished:
            raise StopAsyncIteration
        delta = await self._next()
        sent = delta.logprobs or delta.hidden_states[len(delta.hidden_states) - len(delta.token_ids) :]
        if sent:  # a stream does not keep them
            self._account.grow(-sum(map(len, sent)) - POSITION_OVERHEAD_BYTES * len(sent))
        return delta

    async def collect(self) -> list[Delta]:
        outputs = {sequence: DeltaAccumulator(sequence) for sequence in self.sequences}
        while not self.finished:
            delta = await self._next()
            outputs[delta.sequence].add(delta)
        return [output.merged() for output in outputs.values()]

    def close(self, error: BaseException | None) -> None:
        while self._readers:
            self._readers.pop().cancel()
        for processor in self.processors:
            processor.close(error)

    async def _next(self) -> Delta:
        alone = len(self.processors) == 1
        delta = await (self.processors[0].next(self._account) if alone else self._next_of_any())
        self._finished += delta.finish_reason is not None
        return delta

    async def _next_of_any(self) -> Delta:
        if not self._readers:
            # Bounded, so that a caller who stops reading leaves tokens in their streams, where they are cheap.
            self._ready = asyncio.Queue[Delta | Exception](len(self.processors))
            self._readers = [asyncio.create_task(self._read(each)) for each in self.processors]
        delta = await self._ready.get()
        if isinstance(delta, Exception):
            raise delta
        return delta

    async def _read(self, processor: OutputProcessor) -> None:
        try:
            while not processor.ended:
                await self._ready.put(await processor.next(self._account))
        except Exception as error:
            await self._ready.put(error)
