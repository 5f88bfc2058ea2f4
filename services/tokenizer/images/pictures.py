"""A chat's images: from bytes or URLs to tiles, to their text in the prompt, and to inlays for a worker."""

import asyncio
import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from kvbaton.checkpoint import Checkpoint
from kvbaton.errors import RequestError
from kvbaton.settings import TokenizerSettings
from kvbaton.v1.worker_pb2 import Inlay
from kvbaton.vision import image_settings

from ..request import Chat, Request
from .fetch import BadImage, Fetcher, is_data_url, read_data_url

IMAGE = "<image>"
_FENCE, _WHOLE = "<fake_token_around_image>", "<global-img>"


@dataclass(frozen=True, slots=True)
class Tile:
    pixels: bytes = field(repr=False)  # [side, side, 3] of uint8
    digest: bytes


@dataclass(frozen=True, slots=True)
class Picture:
    text: str  # takes the place of its image token
    tiles: list[Tile]


class Images:
    def __init__(self, settings: TokenizerSettings, checkpoint: Checkpoint) -> None:
        self._settings = settings
        self._vision = checkpoint.vision
        self._fetcher = Fetcher(settings.image_hosts)
        self._threads = ThreadPoolExecutor(settings.image_threads, "image")
        if self._vision:
            from .tiles import Tiling  # a text model's server never loads Pillow

            self._tiling = Tiling.from_config(image_settings(checkpoint.folder), self._vision.tile_side)

    async def prepare(self, chat: Chat, request: Request) -> list[Picture]:
        """One picture for each image, in order. The chat may have a session's turns before the request's own."""
        parts = [
            (index, place, part["image"])
            for index, message in enumerate(chat.messages)
            if isinstance(message.get("content"), list)
            for place, part in enumerate(message["content"])
            if part["type"] == "image"
        ]
        if not parts:
            return []
        earlier = len(chat.messages) - len(request.prompt.messages) if isinstance(request.prompt, Chat) else 0

        def refusal(number: int, problem: str) -> RequestError:
            index, place, _ = parts[number]
            if index < earlier:
                return request.invalid("session_id", f"has an image in an earlier turn that {problem}")
            return request.invalid(f"messages[{index - earlier}].content[{place}]", problem)

        most, seconds = self._settings.max_images, self._settings.image_timeout
        if self._vision is None:
            raise refusal(0, "is an image, and this model takes only text")
        if len(parts) > most:
            raise refusal(most, f"is image {most + 1} of {len(parts)}; the limit is {most}")
        tasks = [asyncio.create_task(self._picture(source)) for *_, source in parts]
        try:
            await asyncio.wait(tasks, timeout=seconds, return_when=asyncio.FIRST_EXCEPTION)
        finally:
            late = [number for number, task in enumerate(tasks) if task.cancel()]
            errors = [task.exception() if task.done() else None for task in tasks]
        for number, error in enumerate(errors):
            if error is not None:
                raise refusal(number, str(error)) if isinstance(error, BadImage) else error
        if late:
            raise refusal(late[0], f"was not fetched and prepared within the limit of {seconds:g} s")
        return [task.result() for task in tasks]

    def expand(self, rendered: str, pictures: list[Picture], request: Request) -> str:
        if self._vision is None:
            return rendered
        first, *others = rendered.split(IMAGE)
        if len(others) != len(pictures):
            problem = f"have {len(pictures)} images, and the chat template made places for {len(others)}"
            raise request.invalid("prompt", problem)
        return first + "".join(picture.text + after for picture, after in zip(pictures, others, strict=True))

    def inlays(self, prompt: list[int], pictures: list[Picture], request: Request) -> list[Inlay]:
        if not pictures:
            return []
        assert self._vision
        tiles, length = [tile for picture in pictures for tile in picture.tiles], self._vision.tile_tokens
        places = [at for at, token in enumerate(prompt) if token == self._vision.image_token]
        starts = places[::length]
        if len(starts) != len(tiles) or places != [
            start + step for start in starts for step in range(length)
        ]:
            problem = f"have {len(places)} image tokens, and their images need {len(tiles)} runs of {length}"
            raise request.invalid("prompt", problem)
        return [
            Inlay(start=start, length=length, digest=tile.digest, pixels=tile.pixels)
            for start, tile in zip(starts, tiles, strict=True)
        ]

    async def _picture(self, source: bytes | str) -> Picture:
        if isinstance(source, str) and not is_data_url(source):
            source = await self._fetcher.fetch(source)
        return await asyncio.get_running_loop().run_in_executor(self._threads, self._cut, source)

    def _cut(self, source: bytes | str) -> Picture:
        from .tiles import decode

        assert self._vision
        data = read_data_url(source) if isinstance(source, str) else source
        tiles, columns = self._tiling.cut(decode(data, self._settings.max_image_pixels))
        run, text = IMAGE * self._vision.tile_tokens, ""
        if columns:
            for row in range(1, len(tiles[:-1]) // columns + 1):
                text += "".join(f"{_FENCE}<row_{row}_col_{at + 1}>{run}" for at in range(columns)) + "\n"
            text += "\n"
        text += f"{_FENCE}{_WHOLE}{run}{_FENCE}"
        return Picture(text, [Tile(pixels, hashlib.sha256(pixels).digest()) for pixels in tiles])
