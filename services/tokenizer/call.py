"""The answers to one call, which may be a batch."""

import asyncio

from .generation import Generation
from .piece import Piece, joined


class Call:
    """Iterate for the pieces of all answers as they come, or await `whole`. One failure fails the call."""

    def __init__(self, generations: list[Generation]) -> None:
        self.generations = generations
        self._unfinished = len(generations)
        # Bounded, so that a caller who stops reading leaves tokens in their streams, where they are cheap.
        self._ready: asyncio.Queue[Piece | Exception] = asyncio.Queue(len(generations))
        self._readers: list[asyncio.Task[None]] = []

    def __aiter__(self) -> "Call":
        return self

    async def __anext__(self) -> Piece:
        if not self._unfinished:
            raise StopAsyncIteration
        piece = await (self.generations[0].next() if len(self.generations) == 1 else self._next_of_any())
        if piece.finish_reason:
            self._unfinished -= 1
        return piece

    async def whole(self) -> list[Piece]:
        pieces: dict[Generation, list[Piece]] = {generation: [] for generation in self.generations}
        async for piece in self:
            pieces[piece.generation].append(piece)
        return [joined(each) for each in pieces.values()]

    def close(self, error: BaseException | None) -> None:
        for reader in self._readers:
            reader.cancel()
        for generation in self.generations:
            generation.close(error)

    async def _next_of_any(self) -> Piece:
        if not self._readers:
            self._readers = [asyncio.create_task(self._read(each)) for each in self.generations]
        piece = await self._ready.get()
        if isinstance(piece, Exception):
            raise piece
        return piece

    async def _read(self, generation: Generation) -> None:
        try:
            while not generation.ended:
                await self._ready.put(await generation.next())
        except Exception as error:
            await self._ready.put(error)
