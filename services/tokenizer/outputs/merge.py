"""The answers to one call, which may be a batch."""

import asyncio

from ..admission.budget import Account
from ..admission.cost import SCORE_BYTES
from .delta import Answer, Delta
from .processor import OutputProcessor


class Call:
    """Iterate for the pieces of all answers as they come, or await `whole`. One failure fails the call."""

    def __init__(self, account: Account) -> None:
        self.generations: list[OutputProcessor] = []
        self._account = account
        self._finished = 0
        self._readers: list[asyncio.Task[None]] = []

    def __aiter__(self) -> "Call":
        return self

    async def __anext__(self) -> Delta:
        if self._finished == len(self.generations):
            raise StopAsyncIteration
        piece = await self._next()
        if scores := piece.logprobs or piece.states[len(piece.states) - len(piece.token_ids) :]:
            self._account.grow(-sum(map(len, scores)) - SCORE_BYTES * len(scores))  # a stream keeps none
        return piece

    async def whole(self) -> list[Delta]:
        answers = {generation: Answer(generation) for generation in self.generations}
        while self._finished < len(self.generations):
            piece = await self._next()
            answers[piece.generation].add(piece)
        return [answer.whole() for answer in answers.values()]

    def close(self, error: BaseException | None) -> None:
        while self._readers:
            self._readers.pop().cancel()
        for generation in self.generations:
            generation.close(error)

    async def _next(self) -> Delta:
        alone = len(self.generations) == 1
        piece = await (self.generations[0].next(self._account) if alone else self._next_of_any())
        self._finished += piece.finish_reason is not None
        return piece

    async def _next_of_any(self) -> Delta:
        if not self._readers:
            # Bounded, so that a caller who stops reading leaves tokens in their streams, where they are cheap.
            self._ready = asyncio.Queue[Delta | Exception](len(self.generations))
            self._readers = [asyncio.create_task(self._read(each)) for each in self.generations]
        piece = await self._ready.get()
        if isinstance(piece, Exception):
            raise piece
        return piece

    async def _read(self, generation: OutputProcessor) -> None:
        try:
            while not generation.ended:
                await self._ready.put(await generation.next(self._account))
        except Exception as error:
            await self._ready.put(error)
