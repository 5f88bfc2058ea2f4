"""A chat's images and audio clips: from bytes or URLs to placeholders in the prompt, and to multimodal inputs."""

import asyncio
import hashlib
import time
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import numpy as np
from cachetools import LRUCache

from kvbaton.checkpoint.checkpoint import Checkpoint
from kvbaton.config.settings import TokenizerSettings
from kvbaton.errors import InvalidOption, RequestError
from kvbaton.v1.worker_pb2 import MEDIA_KIND_PIXELS, MEDIA_KIND_SPECTROGRAM

from ..admission.semaphore import WeightedSemaphore
from ..protocol.engine_request import MultimodalInput
from ..protocol.request import MEDIA_PARTS, Chat, Options, Request
from .fetch import BadMedia, Fetcher, is_data_url, read_data_url

T = TypeVar("T")
Refusal = Callable[[str], RequestError]  # names one image or clip
Admit = Callable[[int], None]  # counts bytes that the call holds, and may raise
_NOUNS = {"image": ("an image", "images"), "audio": ("audio", "clips")}


@dataclass(slots=True)
class ChatMedia:
    """One image or clip of a chat. Its placeholder and its cost are known before `load` makes its inputs."""

    # Replaces what the chat template wrote for it, and has the placeholder token once for each input.
    text: str
    lengths: list[int]  # of its inputs, in tokens
    bulk_bytes: int  # of their data
    make: Callable[[], list[MultimodalInput]]  # without their starts
    refusal: Refusal
    pixels: int = 0  # that making them holds at once
    key: bytes = b""  # of its inputs in the cache, if they are worth a place there
    starts: list[int] = field(default_factory=list)  # of its inputs in the prompt


class MultimodalProcessor:
    """Fetches and decodes a chat's images or clips, within limits on time and memory."""

    def __init__(self, settings: TokenizerSettings, checkpoint: Checkpoint) -> None:
        self._settings = settings
        self._fetcher = Fetcher(settings.image_hosts)
        self._threads = ThreadPoolExecutor(settings.image_threads, "image")
        self._header_thread = ThreadPoolExecutor(1, "image-header")
        # Decoding two of the largest images at once would take a gigabyte.
        self._decoding = WeightedSemaphore(settings.max_image_pixels)
        # An agent sends all of its screenshots again with each turn.
        self._cache = LRUCache[bytes, list[MultimodalInput]](settings.image_cache_mib * 2**20, _bytes_of)
        # The type of part that the model takes, what its template writes for one, and that token.
        self._takes, self._placeholder, self._token, self.audio_processor = "", "", 0, None
        if vision := checkpoint.vision:
            from .registry import PROCESSORS  # a text model's server never loads Pillow

            self._images = PROCESSORS[type(vision)](vision, checkpoint.folder)
            self._takes, self._placeholder, self._token = (
                "image",
                self._images.placeholder,
                vision.image_token,
            )
        elif audio := checkpoint.audio:
            from .qwen3_asr import Qwen3AsrProcessor

            self.audio_processor = Qwen3AsrProcessor(audio)
            self._takes, self._placeholder, self._token = (
                "audio",
                Qwen3AsrProcessor.placeholder,
                audio.audio_token,
            )

    async def open(self, chat: Chat, request: Request, admit: Admit) -> list[ChatMedia]:
        """In order. Images are not yet decoded. The chat may have a session's turns before the request's own."""
        self._check_options(request)
        parts = [
            (index, part_index, part)
            for index, message in enumerate(chat.messages)
            if isinstance(message.get("content"), list)
            for part_index, part in enumerate(message["content"])
            if part["type"] in MEDIA_PARTS
        ]
        if not parts:
            return []
        earlier = len(chat.messages) - len(request.prompt.messages) if isinstance(request.prompt, Chat) else 0

        def refusal(number: int, problem: str) -> RequestError:
            index, part_index, part = parts[number]
            if index < earlier:
                noun = _NOUNS[part["type"]][0]
                return request.invalid("session_id", f"has {noun} in an earlier turn that {problem}")
            return request.invalid(f"messages[{index - earlier}].content[{part_index}]", problem)

        for number, (*_, part) in enumerate(parts):
            if part["type"] != self._takes:
                taken = f"text and {_NOUNS[self._takes][1]}" if self._takes else "text, as it is served here"
                raise refusal(number, f"is {_NOUNS[part['type']][0]}, and this model takes only {taken}")
        if len(parts) > (most := self._settings.max_images):
            raise refusal(most, f"is {self._takes} {most + 1} of {len(parts)}; the limit is {most}")
        refusals = [partial(refusal, number) for number in range(len(parts))]
        work = [
            self._open(part, request.options, each, admit)
            for (*_, part), each in zip(parts, refusals, strict=True)
        ]
        return await self._all(work, refusals, "fetched")

    async def decode_clip(self, data: bytes, refusal: Refusal, admit: Admit) -> np.ndarray:
        """Its samples, which a chat's part may hold in place of the file."""
        (clip,) = await self._all([self._decode_clip(data, admit)], [refusal], "decoded")
        return clip

    def with_placeholders(self, rendered: str, media: list[ChatMedia], request: Request) -> str:
        """A rendered chat with the text of each image or clip in its place."""
        if not self._takes:
            return rendered
        first, *others = rendered.split(self._placeholder)
        if len(others) != len(media):
            problem = f"have {len(media)} {_NOUNS[self._takes][1]}, and the chat template made places for"
            raise request.invalid("prompt", f"{problem} {len(others)}")
        return first + "".join(each.text + after for each, after in zip(media, others, strict=True))

    def expand(self, tokens: list[int], media: list[ChatMedia], request: Request) -> list[int]:
        """That chat's tokens, with each placeholder repeated for all positions of its input. Notes where they start."""
        if not media:
            return tokens
        token, prompt, done = self._token, [], 0
        if (found := tokens.count(token)) != (needed := sum(len(each.lengths) for each in media)):
            raise request.invalid("prompt", f"have {found} {self._takes} tokens, and need {needed}")
        for each in media:
            for length in each.lengths:
                prompt += tokens[done : (at := tokens.index(token, done))]
                each.starts.append(len(prompt))
                prompt += [token] * length
                done = at + 1
        return prompt + tokens[done:]

    async def load(self, media: list[ChatMedia]) -> list[MultimodalInput]:
        """Make their inputs, after `expand`."""
        if not media:
            return []
        loaded = await self._all(list(map(self._load, media)), [each.refusal for each in media], "decoded")
        placed = zip((at for each in media for at in each.starts), chain(*loaded), strict=True)
        return [mm_input._replace(start=start) for start, mm_input in placed]

    def _check_options(self, request: Request) -> None:
        if options := request.options.mm_processor_kwargs:
            if self._takes != "image":
                raise request.invalid("mm_processor_kwargs", "applies only to a model that takes images")
            try:
                self._images.check(options)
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
                raise refusal(str(error)) if isinstance(error, BadMedia) else error
        if late:
            raise refusals[late[0]](f"was not {verb} within the limit of {seconds:g} s")
        return [task.result() for task in tasks]

    async def _open(
        self, part: dict[str, Any], options: Options, refusal: Refusal, admit: Admit
    ) -> ChatMedia:
        source = part[part["type"]]
        if isinstance(source, str) and not is_data_url(source):
            source = await self._fetcher.fetch(source, admit)
        if self.audio_processor:
            clip = source if isinstance(source, np.ndarray) else await self._decode_clip(source, admit)
            return self._open_clip(clip, options.cache_salt, refusal)
        return await asyncio.get_running_loop().run_in_executor(
            self._header_thread, self._open_image, source, part.get("detail") == "low", options, refusal
        )

    def _open_image(
        self, source: bytes | str, low_detail: bool, options: Options, refusal: Refusal
    ) -> ChatMedia:
        from .decoding import decode, read_header

        data, most, salt = _file_of(source), self._settings.max_image_pixels, options.cache_salt
        header = read_header(data, most)
        plan = self._images.plan(header.size, options.mm_processor_kwargs, low_detail=low_detail)
        # A hit in any cache shows in the latency, so the salt is part of every key.
        key = hashlib.sha256(repr((salt, low_detail, plan.size)).encode())
        key.update(data)

        def make() -> list[MultimodalInput]:
            resized = plan.resize(decode(data, header))
            return [
                MultimodalInput.of(0, plan.tokens, each, salt, MEDIA_KIND_PIXELS, plan.size)
                for each in resized
            ]

        pixels = max(header.weight, min(plan.pixels, most))
        return ChatMedia(
            plan.text, [plan.tokens] * plan.inputs, 3 * plan.pixels, make, refusal, pixels, key.digest()
        )

    async def _decode_clip(self, source: bytes | str, admit: Admit) -> np.ndarray:
        """Only decoding shows a clip's length."""
        assert self.audio_processor
        rate, deadline = self.audio_processor.audio.rate, time.monotonic() + self._settings.image_timeout

        def work() -> np.ndarray:
            from .audio_decoding import decode

            return decode(_file_of(source), rate, self._settings.max_audio_seconds, deadline)

        clip = await asyncio.get_running_loop().run_in_executor(self._threads, work)
        admit(clip.nbytes)
        return clip

    def _open_clip(self, clip: np.ndarray, salt: str, refusal: Refusal) -> ChatMedia:
        processor = self.audio_processor
        assert processor
        audio, windows = processor.audio, processor.windows(len(clip))

        def make() -> list[MultimodalInput]:
            kind = MEDIA_KIND_SPECTROGRAM
            return [
                MultimodalInput.of(
                    0, audio.tokens(len(each)), each.tobytes(), salt, kind, (len(each), audio.bins)
                )
                for each in processor.spectrogram(clip)
            ]

        text, lengths = processor.placeholder * len(windows), list(map(audio.tokens, windows))
        return ChatMedia(text, lengths, 4 * audio.bins * sum(windows), make, refusal)

    async def _load(self, media: ChatMedia) -> list[MultimodalInput]:
        if cached := self._cache.get(media.key):
            return cached
        loop = asyncio.get_running_loop()
        await self._decoding.acquire(media.pixels)
        work = self._threads.submit(media.make)
        # A thread cannot be stopped, so the memory is free only once it has ended.
        work.add_done_callback(lambda _: loop.call_soon_threadsafe(self._decoding.release, media.pixels))
        inputs = await asyncio.wrap_future(work)
        if media.key:
            with suppress(ValueError):  # it is larger than the whole cache
                self._cache[media.key] = inputs
        return inputs


def _file_of(source: bytes | str) -> bytes:
    return read_data_url(source) if isinstance(source, str) else source


def _bytes_of(inputs: list[MultimodalInput]) -> int:
    return sum(each.held_bytes for each in inputs)
