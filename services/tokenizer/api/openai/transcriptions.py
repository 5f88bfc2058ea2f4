"""/v1/audio/transcriptions."""

import math
import re
from typing import TYPE_CHECKING, Any, Literal

import msgspec
import numpy as np
from aiohttp import web

from kvbaton.errors import brief

from ...frontend import Frontend
from ...multimodal.segments import segments
from ...outputs.delta import Delta
from ...protocol.request import Chat, Options, Request, invalid
from ..http import form_body
from ..http.encoding import event
from ..http.exchange import HttpExchange
from ..http.generate import REQUEST_ID_HEADER, assign_request_id
from ..http.ignored import ignore
from ..http.keep_alive import KeepAlive

if TYPE_CHECKING:
    from ...multimodal.qwen3_asr import Qwen3AsrProcessor

SEGMENT_SECONDS = 120
_CONTEXT_A_SECOND = 40  # tokens: the audio's, the transcript's, and a share of the prompt
# A model that repeats itself in silence or music is stopped here. Fast speech takes a third of it.
_OUTPUT_A_SECOND, _LEAST_OUTPUT = 20, 32
_UNSUPPORTED = ("timestamp_granularities", "include", "known_speaker_names", "known_speaker_references")
_UNSPACED = re.compile("[\u0e00-\u0e7f\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]")  # Thai, Chinese and Japanese


class TranscriptionBody(msgspec.Struct):
    """A recording, and what is known of it."""

    file: bytes
    model: str = ""
    language: str = ""
    prompt: str = ""
    response_format: Literal["json", "text", "verbose_json"] = "json"
    temperature: float = 0.0
    seed: int | None = None
    stream: bool = False
    cache_salt: str = ""


class Transcript:
    """Joins the answers for a recording's segments, which come in any order."""

    def __init__(self, processor: "Qwen3AsrProcessor", count: int, opening: str) -> None:
        self.text = self.language = ""
        self._processor, self._answers, self._ended = processor, [opening] * count, [False] * count
        self._current = self._shown = 0  # a segment, and the characters of it that are in `text`

    def add(self, delta: Delta) -> str:
        """Returns what is new at the end of `text`."""
        index, before = delta.sequence.index, len(self.text)
        self._answers[index] += delta.text
        self._ended[index] = delta.finish_reason is not None
        while self._current < len(self._answers):
            answer, ended = self._answers[self._current], self._ended[self._current]
            language, words = self._processor.split(answer) or ("", answer if ended else "")
            self.language = self.language or language
            if new := words.strip()[self._shown :]:
                spaced = self.text and not self._shown and not _UNSPACED.search(self.text[-1] + new[0])
                self.text, self._shown = self.text + " " * bool(spaced) + new, self._shown + len(new)
            if not ended:
                break
            self._current, self._shown = self._current + 1, 0
        return self.text[before:]


async def transcribe(frontend: Frontend, exchange: HttpExchange) -> web.StreamResponse:
    account, headers, media = exchange.account, exchange.request.headers, frontend.input_processor.media
    request_id = assign_request_id(exchange, "transcription")
    body = await account.offload(_body_of, await exchange.read_bytes(), headers.get("Content-Type", ""))
    if not (processor := media.audio_processor):
        raise invalid("model", f"{frontend.model.name!r} takes no audio")
    await frontend.loras.resolve(body.model, "model")
    opening = processor.opening(_language(body.language, processor.languages)) if body.language else ""
    clip = await media.decode_clip(body.file, lambda problem: invalid("file", problem), account.take)
    rate, longest = (
        processor.audio.rate,
        max(1, min(SEGMENT_SECONDS, frontend.max_length // _CONTEXT_A_SECOND)),
    )
    parts = await account.offload(segments, clip, rate, longest)
    requests = [_request(body, each, len(each) / rate, opening, request_id) for each in parts]
    transcript = Transcript(processor, len(requests), opening)
    while_held = KeepAlive().sender(exchange) if body.stream else None
    async with frontend.generate(requests, headers, account, while_held) as outputs:
        async for delta in outputs:
            if (new := transcript.add(delta)) and body.stream:
                await exchange.send_events(event({"type": "transcript.text.delta", "delta": new}))
        inputs = sum(len(each.prompt) for each in outputs.sequences)
        generated = sum(each.completion_tokens for each in outputs.sequences)
    usage = {"input_tokens": inputs, "output_tokens": generated, "total_tokens": inputs + generated}
    result: dict[str, Any] = {"text": transcript.text, "usage": {"type": "tokens"} | usage}
    if body.stream:
        return await exchange.end_events(event({"type": "transcript.text.done"} | result))
    if body.response_format == "text":
        return web.Response(text=transcript.text + "\n", headers=exchange.response_headers())
    if body.response_format == "verbose_json":
        seconds = len(clip) / rate
        result |= {"task": "transcribe", "language": transcript.language.lower(), "duration": seconds}
        result["usage"] = {"type": "duration", "seconds": math.ceil(seconds)}
    return await exchange.send(result)


def _body_of(data: bytes, content_type: str) -> TranscriptionBody:
    form, fields = form_body.parse(data, content_type), {}
    if "file" not in form:
        raise invalid("file", "is required")
    known = {each.name: each.type for each in msgspec.structs.fields(TranscriptionBody)}
    for name, value in form.items():
        if (plain := name.removesuffix("[]")) in _UNSUPPORTED:
            raise invalid(plain, "is not supported; leave it out")
        if name not in known:
            ignore(name)
        elif name != "file" and value:
            try:
                fields[name] = msgspec.convert(value.decode(), known[name], strict=False)
            except (UnicodeError, msgspec.ValidationError):
                wanted = {"response_format": "json, text or verbose_json", "stream": "true or false"}.get(
                    name
                )
                wanted = wanted or ("UTF-8" if known[name] is str else "a number")
                raise invalid(
                    name, f"must be {wanted}, not {brief(value.decode(errors='replace'))}"
                ) from None
    return TranscriptionBody(form["file"], **fields)


def _language(given: str, languages: dict[str, str]) -> str:
    """Its name, from that or from its ISO code."""
    for code, name in languages.items():
        if given.lower() in (code, name.lower()):
            return name
    raise invalid("language", f"is {brief(given)}, which is not supported; supported: {', '.join(languages)}")


def _request(
    body: TranscriptionBody, clip: np.ndarray, seconds: float, opening: str, request_id: str
) -> Request:
    messages: list[dict[str, Any]] = [{"role": "system", "content": body.prompt}] if body.prompt else []
    messages.append({"role": "user", "content": [{"type": "audio", "audio": clip}]})
    options = Options(
        model=body.model,
        temperature=body.temperature,
        seed=body.seed,
        cache_salt=body.cache_salt,
        max_tokens=_LEAST_OUTPUT + int(_OUTPUT_A_SECOND * seconds),
        skip_special_tokens=False,  # one ends the answer's opening
    )
    names = {"request_id": REQUEST_ID_HEADER, f"messages[{len(messages) - 1}].content[0]": "file"}
    return Request(
        Chat(messages, opening=opening), options, request_id, field_names=names, clamps_max_tokens=True
    )
