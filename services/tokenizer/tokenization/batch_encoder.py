"""Turns prompts into tokens, in batches and off the event loop."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from kvbaton.errors import ContextLengthExceeded
from kvbaton.rpc.lifecycle import spawn

from ..protocol import limits
from ..protocol.request import Chat, Pooled, Request
from .chat_template import ChatTemplate
from .tokenizer import Vocabulary
from .turn_cache import PIECE_CHARACTERS, TurnCache

_LONG = 2**16  # characters; a call with more takes tens of milliseconds, and must not hold up short ones
BATCH_CHARACTERS = 2**16  # after which a batch is closed, so that the first of a burst can start
_SHORT_CALL = 256  # prompts
_MESSAGE_CHARACTERS = 32  # about what a template adds to each message
_WINDOW = 2**16  # characters
_CUT_TOKENS = 64  # a cut through a text adds fewer than this


def refuse_if_far_too_long(
    request: Request, text: str, limit: int, encode: Callable[[str], list[int]]
) -> None:
    """A tokenizer takes hundreds of bytes for each token. So count those of a very long text in windows."""
    if len(text) <= _WINDOW or len(text.encode()) <= min(6 * limit, 12 * _WINDOW):
        return
    tokens = 0
    for at in range(0, len(text), _WINDOW):
        if (tokens := tokens + len(encode(text[at : at + _WINDOW])) - _CUT_TOKENS) > limit:
            problem = f"has more than {tokens} tokens; the limit is {limit}"
            raise ContextLengthExceeded.of(request.name("prompt"), problem)


class BatchEncoder:
    """Renders and tokenizes prompts on threads. Short prompts of concurrent calls share a batch."""

    def __init__(self, vocabulary: Vocabulary, template: ChatTemplate, context_length: int) -> None:
        self._vocabulary = vocabulary
        self._template = template
        self._turns = TurnCache(vocabulary)
        self._most_characters = max(limits.TEXT_CHARACTERS, context_length * limits.CHARACTERS_PER_TOKEN)
        self._short_pool = ThreadPoolExecutor(1, "tokenize")
        self._long_pool = ThreadPoolExecutor(2, "tokenize-long")
        self._waiting: deque[tuple[Request, int, asyncio.Future[list[int] | Exception]]] = deque()
        self._working = False

    async def encode(
        self, requests: Sequence[Request], sizes: Sequence[int], limit: int
    ) -> AsyncIterator[list[int]]:
        """The prompts of one call, as tokens. One that is far beyond `limit` is refused before it is tokenized."""
        loop = asyncio.get_running_loop()
        if sum(sizes) > _LONG or len(requests) > _SHORT_CALL or not any(sizes):
            for request in requests:  # one at a time: long calls are interleaved, and a refused one stops
                if isinstance(request.prompt, list):
                    yield request.prompt
                else:
                    yield (await loop.run_in_executor(self._long_pool, self._encode_all, [request], limit))[0]
            return
        futures = [loop.create_future() for _ in requests]
        self._waiting.extend(zip(requests, sizes, futures, strict=True))
        if not self._working:
            self._working = True
            spawn(self._work())
        for future in futures:
            if isinstance(result := await future, Exception):
                raise result
            yield result

    def measure(self, request: Request) -> int:
        """The characters of its prompt. Refuses too many."""
        prompt, options, extra = request.prompt, request.options, 0
        if isinstance(prompt, Chat):
            values = [value for message in prompt.without_media_data() for value in message.values()]
            size = sum(len(str(value)) for value in (*values, options.chat_template_kwargs, options.tools))
            extra = _MESSAGE_CHARACTERS * len(prompt.messages)
        elif isinstance(prompt, Pooled):
            size = sum(len(text) for text in (prompt.first, prompt.second) if isinstance(text, str))
            if prompt.truncate:
                return size
        else:
            size = len(prompt) if isinstance(prompt, str) else 0
        if size > self._most_characters:
            problem = f"has {size} characters; the limit is {self._most_characters}"
            raise ContextLengthExceeded.of(request.name("prompt"), problem)
        return size + extra

    async def _work(self) -> None:
        """Whatever arrives while one batch is tokenized makes the next, so a lone prompt never waits."""
        loop = asyncio.get_running_loop()
        while self._waiting:
            batch, futures, characters = [], [], 0
            while self._waiting and characters < BATCH_CHARACTERS:
                request, size, future = self._waiting.popleft()
                batch.append(request)
                futures.append(future)
                characters += size
            results = await loop.run_in_executor(self._short_pool, self._encode_batch, batch)
            for future, result in zip(futures, results, strict=True):
                if not future.cancelled():
                    future.set_result(result)
        self._working = False

    def _encode_batch(self, requests: Sequence[Request]) -> list[list[int] | Exception]:
        try:
            return list(self._encode_all(requests))
        except Exception as error:
            if len(requests) == 1:
                return [error]
        return [self._encode_batch([request])[0] for request in requests]  # only the bad one may fail

    def _encode_all(self, requests: Sequence[Request], limit: int | None = None) -> list[list[int]]:
        prompts: dict[int, list[int]] = {}
        # By whether they are chats, and whether the tokenizer adds its special tokens.
        texts: dict[tuple[bool, bool], dict[int, str]] = {}
        for index, request in enumerate(requests):
            prompt, special = request.prompt, request.options.add_special_tokens
            if isinstance(prompt, list):
                prompts[index] = prompt
            elif isinstance(prompt, Chat):  # the template writes BOS itself
                text = self._template.render(prompt, request)
                text = (prompt.expand(text) if prompt.expand else text) + prompt.opening
                texts.setdefault((True, special is True), {})[index] = text
            else:
                assert isinstance(prompt, str)
                texts.setdefault((False, special is not False), {})[index] = prompt
        for (chats, special), group in texts.items():
            encode = self._vocabulary.encode_chats if chats else self._vocabulary.encode
            if limit:
                count = partial(_encode_one, encode)
                for index, text in group.items():
                    refuse_if_far_too_long(requests[index], text, limit, count)
            for index in [
                at for at, text in group.items() if chats and not special and len(text) > PIECE_CHARACTERS
            ]:
                prompts[index] = self._turns.encode(group.pop(index), requests[index].options.cache_salt)
            encoded = encode(list(group.values()), add_special_tokens=special)
            prompts.update(zip(group, encoded, strict=True))
        return [prompts[index] for index in range(len(requests))]


def _encode_one(encode: Callable[..., list[list[int]]], text: str) -> list[int]:
    return encode([text], add_special_tokens=False)[0]
