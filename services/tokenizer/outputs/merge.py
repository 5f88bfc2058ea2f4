"""Merges the outputs of all sequences of one API call: a batch of prompts, each with `n` samples."""

import asyncio

from ..admission.budget import Account
from ..admission.cost import POSITION_OVERHEAD_BYTES
from .delta import Delta, DeltaAccumulator, SequenceState
from .processor import OutputProcessor


class CallOutputs:
    """Iterate for all sequences' deltas as they come, or await `collect`. One failure fails the call.

    In a resumed call the replayed deltas come first, so nothing is sent until every sequence has reached its mark.
    """

    def __init__(self, account: Account) -> None:
        self.processors: list[OutputProcessor] = []
        self._account = account
        self._finished = 0
        self._replaying: list[OutputProcessor] = []  # the next one last
        self._readers: list[asyncio.Task[None]] = []

    @property
    def sequences(self) -> list[SequenceState]:
        return [processor.sequence for processor in self.processors]

    @property
    def finished(self) -> bool:
        return self._finished == len(self.processors)

    def add(self, processors: list[OutputProcessor]) -> None:
        self.processors += processors
        for processor in processors:
            if processor.replay:  # a delta that is sent again comes after all that are replayed
                self._replaying.insert(0 if processor.replay.repeats else len(self._replaying), processor)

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
        if self._replaying:
            delta = await self._next_replayed()
        elif len(self.processors) == 1:
            delta = await self.processors[0].next(self._account)
        else:
            delta = await self._next_of_any()
        self._finished += delta.finish_reason is not None
        return delta

    async def _next_replayed(self) -> Delta:
        await asyncio.sleep(0)  # its tokens are there already, so nothing else would let other calls run
        delta = await self._replaying[-1].next(self._account)
        if not self._replaying[-1].replay:
            self._replaying.pop()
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
