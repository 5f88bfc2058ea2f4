"""A chat's images: from bytes or URLs to tiles, to placeholders in the prompt, and to multimodal inputs."""

import asyncio
import hashlib
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from kvbaton.checkpoint.checkpoint import Checkpoint
from kvbaton.checkpoint.vision import image_settings
from kvbaton.config.settings import TokenizerSettings
from kvbaton.errors import RequestError
from kvbaton.v1.worker_pb2 import MultimodalInput

from ..admission.semaphore import WeightedSemaphore
from ..protocol.request import Chat, Request
from .fetch import BadImage, Fetcher, is_data_url, read_data_url

if TYPE_CHECKING:
    from .idefics3 import Header, Tiling

T = TypeVar("T")
Refusal = Callable[[str], RequestError]  # names one image
IMAGE = "<image>"
_FENCE, _WHOLE = "<fake_token_around_image>", "<global-img>"


@dataclass(slots=True)
class ChatImage:
    """One image of a chat. Its header gives its placeholder and its cost, before `tile` decodes it."""

    data: bytes = field(repr=False)
    header: "Header"
    tiling: "Tiling"
    text: str  # the placeholder that replaces its image token
    tile_bytes: int
    refusal: Refusal
    # Without their positions in the prompt.
    tiles: list[MultimodalInput] = field(default_factory=list, repr=False)


class MultimodalProcessor:
    """Fetches, decodes and tiles a chat's images, within limits on time and memory."""

    def __init__(self, settings: TokenizerSettings, checkpoint: Checkpoint) -> None:
        self._settings = settings
        self._vision = checkpoint.vision
        self._fetcher = Fetcher(settings.image_hosts)
        self._threads = ThreadPoolExecutor(settings.image_threads, "image")
        self._header_thread = ThreadPoolExecutor(1, "image-header")
        # Decoding two of the largest images at once would take a gigabyte.
        self._decoding = WeightedSemaphore(settings.max_image_pixels)
        if self._vision:
            from .idefics3 import Tiling  # a text model's server never loads Pillow

            self._tiling = Tiling.from_config(image_settings(checkpoint.folder), self._vision.tile_side)

    async def open(self, chat: Chat, request: Request, admit: Callable[[int], None]) -> list[ChatImage]:
        """The images in order, not yet decoded. The chat may have a session's turns before the request's own.

        `admit` gets the size of each chunk that is downloaded, and may raise.
        """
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
            raise refusal(0, "is an image, and this model takes only text")
        if len(parts) > most:
            raise refusal(most, f"is image {most + 1} of {len(parts)}; the limit is {most}")
        refusals = [partial(refusal, number) for number in range(len(parts))]
        work = [self._open(part, each, admit) for (*_, part), each in zip(parts, refusals, strict=True)]
        return await self._all(work, refusals, "fetched")

    async def tile(self, images: list[ChatImage]) -> None:
        if images:
            await self._all(list(map(self._tile, images)), [each.refusal for each in images], "decoded")

    def expand(self, rendered: str, images: list[ChatImage], request: Request) -> str:
        if self._vision is None:
            return rendered
        first, *others = rendered.split(IMAGE)
        if len(others) != len(images):
            problem = f"have {len(images)} images, and the chat template made places for {len(others)}"
            raise request.invalid("prompt", problem)
        return first + "".join(image.text + after for image, after in zip(images, others, strict=True))

    def mm_inputs(
        self, prompt: list[int], images: list[ChatImage], request: Request
    ) -> list[MultimodalInput]:
        if not images:
            return []
        assert self._vision
        tiles, length = [tile for image in images for tile in image.tiles], self._vision.tile_tokens
        positions = [at for at, token in enumerate(prompt) if token == self._vision.image_token]
        starts = positions[::length]
        if len(starts) != len(tiles) or positions != [
            start + step for start in starts for step in range(length)
        ]:
            problem = (
                f"have {len(positions)} image tokens, and their images need {len(tiles)} runs of {length}"
            )
            raise request.invalid("prompt", problem)
        for start, tile in zip(starts, tiles, strict=True):
            tile.start, tile.length = start, length
        return tiles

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

    async def _open(self, part: dict[str, Any], refusal: Refusal, admit: Callable[[int], None]) -> ChatImage:
        source = part["image"]
        tiling = replace(self._tiling, splits=False) if part.get("detail") == "low" else self._tiling
        if isinstance(source, str) and not is_data_url(source):
            source = await self._fetcher.fetch(source, admit)
        return await asyncio.get_running_loop().run_in_executor(
            self._header_thread, self._read, source, tiling, refusal
        )

    def _read(self, source: bytes | str, tiling: "Tiling", refusal: Refusal) -> ChatImage:
        from .idefics3 import read_header

        assert self._vision
        data = read_data_url(source) if isinstance(source, str) else source
        header = read_header(data, self._settings.max_image_pixels)
        (columns, rows), run, text = tiling.grid(header.size), IMAGE * self._vision.tile_tokens, ""
        for row in range(1, rows + 1):
            text += "".join(f"{_FENCE}<row_{row}_col_{at + 1}>{run}" for at in range(columns)) + "\n"
        text += "\n" * bool(rows) + f"{_FENCE}{_WHOLE}{run}{_FENCE}"
        tile_bytes = (columns * rows + 1) * 3 * self._vision.tile_side**2
        return ChatImage(data, header, tiling, text, tile_bytes, refusal)

    async def _tile(self, image: ChatImage) -> None:
        loop, weight = asyncio.get_running_loop(), image.header.weight
        await self._decoding.acquire(weight)
        work = self._threads.submit(self._tiles_of, image)
        # A thread cannot be stopped, so the memory is free only once it has ended.
        work.add_done_callback(lambda _: loop.call_soon_threadsafe(self._decoding.release, weight))
        image.tiles = await asyncio.wrap_future(work)

    def _tiles_of(self, image: ChatImage) -> list[MultimodalInput]:
        from .idefics3 import decode

        tiles = image.tiling.tile(decode(image.data, image.header))
        return [MultimodalInput(digest=hashlib.sha256(pixels).digest(), pixels=pixels) for pixels in tiles]
