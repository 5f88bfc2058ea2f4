"""A chat's images: from bytes or URLs to pixels, to placeholders in the prompt, and to multimodal inputs."""

import asyncio
import hashlib
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeVar

from cachetools import LRUCache

from kvbaton.checkpoint.checkpoint import Checkpoint
from kvbaton.config.settings import TokenizerSettings
from kvbaton.errors import InvalidOption, RequestError

from ..admission.semaphore import WeightedSemaphore
from ..protocol.engine_request import MultimodalInput
from ..protocol.request import Chat, Options, Request
from .fetch import BadImage, Fetcher, is_data_url, read_data_url

if TYPE_CHECKING:
    from .base import ImagePlan
    from .decoding import Header

T = TypeVar("T")
Refusal = Callable[[str], RequestError]  # names one image


@dataclass(slots=True)
class ChatImage:
    """One image of a chat. Its header gives its placeholder and its cost, before `load` decodes it."""

    data: bytes = field(repr=False)
    header: "Header"
    plan: "ImagePlan"
    salt: str  # a hit in any cache shows in the latency, so the request's cache_salt is part of every key
    key: bytes  # of its inputs in the cache
    refusal: Refusal
    starts: list[int] = field(default_factory=list)  # of its inputs in the prompt


class MultimodalProcessor:
    """Fetches, decodes and resizes a chat's images, within limits on time and memory."""

    def __init__(self, settings: TokenizerSettings, checkpoint: Checkpoint) -> None:
        self._settings = settings
        self._vision = checkpoint.vision
        self._fetcher = Fetcher(settings.image_hosts)
        self._threads = ThreadPoolExecutor(settings.image_threads, "image")
        self._header_thread = ThreadPoolExecutor(1, "image-header")
        # Decoding two of the largest images at once would take a gigabyte.
        self._decoding = WeightedSemaphore(settings.max_image_pixels)
        # An agent sends all of its screenshots again with each turn.
        self._cache = LRUCache[bytes, list[MultimodalInput]](settings.image_cache_mib * 2**20, _bytes_of)
        if self._vision:
            from .registry import PROCESSORS  # a text model's server never loads Pillow

            self._processor = PROCESSORS[type(self._vision)](self._vision, checkpoint.folder)

    async def open(self, chat: Chat, request: Request, admit: Callable[[int], None]) -> list[ChatImage]:
        """The images in order, not yet decoded. The chat may have a session's turns before the request's own.

        `admit` gets the size of each chunk that is downloaded, and may raise.
        """
        self._check_options(request)
        parts = [
            (index, part_index, part)
            for index, message in enumerate(chat.messages)
            if isinstance(message.get("content"), list)
            for part_index, part in enumerate(message["content"])
            if part["type"] == "image"
        ]
        if not parts:
            return []
        earlier = len(chat.messages) - len(request.prompt.messages) if isinstance(request.prompt, Chat) else 0

        def refusal(number: int, problem: str) -> RequestError:
            index, part_index, _ = parts[number]
            if index < earlier:
                return request.invalid("session_id", f"has an image in an earlier turn that {problem}")
            return request.invalid(f"messages[{index - earlier}].content[{part_index}]", problem)

        most = self._settings.max_images
        if self._vision is None:
            raise refusal(0, "is an image, and this model takes only text, as it is served here")
        if len(parts) > most:
            raise refusal(most, f"is image {most + 1} of {len(parts)}; the limit is {most}")
        refusals = [partial(refusal, number) for number in range(len(parts))]
        work = [
            self._open(part, request.options, each, admit)
            for (*_, part), each in zip(parts, refusals, strict=True)
        ]
        return await self._all(work, refusals, "fetched")

    def with_placeholders(self, rendered: str, images: list[ChatImage], request: Request) -> str:
        """A rendered chat with each image's own text, which has one image token for each of its inputs."""
        if self._vision is None:
            return rendered
        first, *others = rendered.split(self._processor.placeholder)
        if len(others) != len(images):
            problem = f"have {len(images)} images, and the chat template made places for {len(others)}"
            raise request.invalid("prompt", problem)
        return first + "".join(image.plan.text + after for image, after in zip(images, others, strict=True))

    def expand(self, tokens: list[int], images: list[ChatImage], request: Request) -> list[int]:
        """That chat's tokens, with each image token repeated for all positions of its input. Notes where they start."""
        if not (images and self._vision):
            return tokens
        token, prompt, done = self._vision.image_token, [], 0
        if (found := tokens.count(token)) != (needed := sum(image.plan.inputs for image in images)):
            raise request.invalid("prompt", f"have {found} image tokens, and their images need {needed}")
        for image in images:
            for _ in range(image.plan.inputs):
                prompt += tokens[done : (at := tokens.index(token, done))]
                image.starts.append(len(prompt))
                prompt += [token] * image.plan.tokens
                done = at + 1
        return prompt + tokens[done:]

    async def load(self, images: list[ChatImage]) -> list[MultimodalInput]:
        """Decode and resize them, after `expand`."""
        if not images:
            return []
        loaded = await self._all(list(map(self._load, images)), [each.refusal for each in images], "decoded")
        placed = zip((at for image in images for at in image.starts), chain(*loaded), strict=True)
        return [mm_input._replace(start=start) for start, mm_input in placed]

    def _check_options(self, request: Request) -> None:
        if options := request.options.mm_processor_kwargs:
            if self._vision is None:
                raise request.invalid("mm_processor_kwargs", "applies only to a model that takes images")
            try:
                self._processor.check(options)
            except InvalidOption as error:
                raise request.invalid(error.option, error.problem) from None

    async def _all(
        self, work: list[Coroutine[Any, Any, T]], refusals: Sequence[Refusal], verb: str
    ) -> list[T]:
        tasks, seconds = list(map(asyncio.create_task, work)), self._settings.image_timeout
        try:
            await asyncio.wait(tasks, timeout=seconds, return_when=asyncio.FIRST_EXCEPTION)
        finally:
            late = [number for number, task in enumerate(tasks) if task.cancel()]
            errors = [task.exception() if task.done() else None for task in tasks]
        for refusal, error in zip(refusals, errors, strict=True):
            if error is not None:
                raise refusal(str(error)) if isinstance(error, BadImage) else error
        if late:
            raise refusals[late[0]](f"was not {verb} within the limit of {seconds:g} s")
        return [task.result() for task in tasks]

    async def _open(
        self, part: dict[str, Any], options: Options, refusal: Refusal, admit: Callable[[int], None]
    ) -> ChatImage:
        source = part["image"]
        if isinstance(source, str) and not is_data_url(source):
            source = await self._fetcher.fetch(source, admit)
        return await asyncio.get_running_loop().run_in_executor(
            self._header_thread, self._read, source, part.get("detail") == "low", options, refusal
        )

    def _read(self, source: bytes | str, low_detail: bool, options: Options, refusal: Refusal) -> ChatImage:
        from .decoding import read_header

        data = read_data_url(source) if isinstance(source, str) else source
        header = read_header(data, self._settings.max_image_pixels)
        plan = self._processor.plan(header.size, options.mm_processor_kwargs, low_detail=low_detail)
        key = hashlib.sha256(repr((options.cache_salt, low_detail, plan.size)).encode())
        key.update(data)
        return ChatImage(data, header, plan, options.cache_salt, key.digest(), refusal)

    async def _load(self, image: ChatImage) -> list[MultimodalInput]:
        if cached := self._cache.get(image.key):
            return cached
        loop, most = asyncio.get_running_loop(), self._settings.max_image_pixels
        await self._decoding.acquire(weight := max(image.header.weight, min(image.plan.pixels, most)))
        work = self._threads.submit(_inputs_of, image)
        # A thread cannot be stopped, so the memory is free only once it has ended.
        work.add_done_callback(lambda _: loop.call_soon_threadsafe(self._decoding.release, weight))
        inputs = await asyncio.wrap_future(work)
        with suppress(ValueError):  # it is larger than the whole cache
            self._cache[image.key] = inputs
        return inputs


def _inputs_of(image: ChatImage) -> list[MultimodalInput]:
    from .decoding import decode

    plan = image.plan
    resized = plan.resize(decode(image.data, image.header))
    return [MultimodalInput.of(0, plan.tokens, pixels, image.salt, plan.size) for pixels in resized]


def _bytes_of(inputs: list[MultimodalInput]) -> int:
    return sum(each.held_bytes for each in inputs)
