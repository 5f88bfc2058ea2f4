"""Turns prompts into tokens, in batches and off the event loop."""

import asyncio
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from kvbaton.lifecycle import spawn

from . import limits
from .request import Chat, Request
from .template import ChatTemplate
from .vocabulary import Vocabulary

_LONG = 2**16  # characters; a call with more takes tens of milliseconds, and must not hold up short ones
_BATCH = 2**16  # characters after which a batch is closed, so that the first of a burst can start


class Encoder:
    def __init__(self, vocabulary: Vocabulary, template: ChatTemplate, context_length: int) -> None:
        self._vocabulary = vocabulary
        self._template = template
        # No longer text can fit, and tokenising it to find that out would take seconds.
        self._most_characters = max(limits.TEXT_CHARACTERS, context_length * vocabulary.longest_token)
        self._short_lane = ThreadPoolExecutor(1, "tokenize")
        self._long_lane = ThreadPoolExecutor(2, "tokenize-long")
        self._waiting: deque[tuple[Request, int, asyncio.Future[list[int] | Exception]]] = deque()
        self._working = False

    async def encode(self, requests: Sequence[Request]) -> list[list[int]]:
        """The prompts of one call, as tokens. Raises the error of the first one that is bad."""
        sizes = [self._measure(request) for request in requests]
        loop = asyncio.get_running_loop()
        if all(isinstance(request.prompt, list) for request in requests):
            results = self._encode_batch(requests)
        elif sum(sizes) > _LONG:
            results = []
            for request in requests:  # one at a time: long calls take turns, and a cancelled one stops
                results += await loop.run_in_executor(self._long_lane, self._encode_batch, [request])
        else:
            futures = [loop.create_future() for _ in requests]
            self._waiting.extend(zip(requests, sizes, futures, strict=True))
            if not self._working:
                self._working = True
                spawn(self._work())
            results = [await future for future in futures]
        prompts = []
        for result in results:
            if isinstance(result, Exception):
                raise result
            prompts.append(result)
        return prompts

    def _measure(self, request: Request) -> int:
        prompt = request.prompt
        if isinstance(prompt, Chat):
            options = request.options
            values = [value for message in prompt.shown() for value in message.values()]
            size = sum(len(str(value)) for value in (*values, options.chat_template_kwargs, options.tools))
        else:
            size = len(prompt) if isinstance(prompt, str) else 0
        if size > self._most_characters:
            raise request.invalid("prompt", f"has {size} characters; the limit is {self._most_characters}")
        return size

    async def _work(self) -> None:
        """Whatever arrives while one batch is tokenised makes the next, so a lone prompt never waits."""
        loop = asyncio.get_running_loop()
        while self._waiting:
            batch, futures, characters = [], [], 0
            while self._waiting and characters < _BATCH:
                request, size, future = self._waiting.popleft()
                batch.append(request)
                futures.append(future)
                characters += size
            results = await loop.run_in_executor(self._short_lane, self._encode_batch, batch)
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

    def _encode_all(self, requests: Sequence[Request]) -> list[list[int]]:
        prompts: dict[int, list[int]] = {}
        # By whether they are chats, and whether the tokenizer adds its special tokens.
        texts: dict[tuple[bool, bool], dict[int, str]] = {}
        for index, request in enumerate(requests):
            prompt, special = request.prompt, request.options.add_special_tokens
            if isinstance(prompt, list):
                prompts[index] = prompt
            elif isinstance(prompt, Chat):  # the template writes BOS itself
                text = self._template.render(prompt, request)
                text = prompt.expand(text) if prompt.expand else text
                texts.setdefault((True, special is True), {})[index] = text
            else:
                assert isinstance(prompt, str)
                texts.setdefault((False, special is not False), {})[index] = prompt
        for (chats, special), group in texts.items():
            encode = self._vocabulary.encode_chats if chats else self._vocabulary.encode
            encoded = encode(list(group.values()), add_special_tokens=special)
            prompts.update(zip(group, encoded, strict=True))
        return [prompts[index] for index in range(len(requests))]
