"""Loads an OpenAI-compatible endpoint with streaming requests, and measures what the client sees."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.parse import urlsplit

import aiohttp
import msgspec

from .errors import StartupError

# Each is one token in common vocabularies, with or without a space before it.
_WORDS = """
the of and to in is that for it as with was on be by at this have from or one had not but what all were
when we there can an your which their said if do will each about how up out them then she many some so
these would other into has more her two like him see time could no make than first been its who now
people my made over did down only way find use may water long little very after words called just where
most know
"""


@dataclass(frozen=True, kw_only=True)
class Workload:
    """What to send, and where."""

    url: str = "http://127.0.0.1:8000"  # `/v1` is added if it has no path
    model: str | None = None  # by default, the first that the endpoint lists
    api_key: str | None = None
    requests: int = 64
    concurrency: int = 16
    rate: float | None = None  # Poisson arrivals a second; None sends as soon as there is a free slot
    input_tokens: int = 128
    output_tokens: int = 128
    prompts: Literal["tokens", "text", "chat"] = "tokens"
    vocab_size: int = 32000  # random token ids are below this
    temperature: float = 0.0
    extensions: bool = True  # send `ignore_eos` and `continuous_usage_stats`, which OpenAI itself lacks
    seed: int | None = None  # by default new prompts each run, so that none is in a prefix cache
    timeout: float = 600.0  # seconds for one request


@dataclass(frozen=True)
class Spread:
    """Of some durations, in milliseconds."""

    mean: float
    p50: float
    p99: float
    max: float

    @staticmethod
    def of(seconds: list[float]) -> "Spread | None":
        if not seconds:
            return None
        ms = sorted(1000 * each for each in seconds)
        p50, p99 = (ms[(percent * len(ms) - 1) // 100] for percent in (50, 99))  # by nearest rank
        return Spread(sum(ms) / len(ms), p50, p99, ms[-1])


@dataclass(frozen=True)
class Report:
    """Only completed requests count towards tokens and times."""

    model: str
    completed: int
    failed: int
    errors: dict[str, int]  # how often each message came
    seconds: float
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    requests_per_second: float
    output_tokens_per_second: float
    first_token_ms: Spread | None  # from sending the request
    # Also from sending it: in a disaggregated server, this includes the handoff.
    second_token_ms: Spread | None
    inter_token_ms: Spread | None  # over all tokens; those of one chunk share the wait for it equally
    inter_chunk_ms: Spread | None  # the waits themselves, which show a stall at full length


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    prompt_tokens_details: _Details | None = None


class _Delta(msgspec.Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Choice(msgspec.Struct):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


class _Failure(Exception):
    pass


@dataclass
class _Answer:
    arrivals: list[tuple[float, int]] = field(default_factory=list)  # (seconds since sending, new tokens)
    tokens: int = 0
    usage: _Usage | None = None
    finish_reason: str | None = None
    running_count: bool = False  # chunks have had usage from the first token on

    def take(self, chunk: _Chunk, now: float) -> None:
        if chunk.error:
            raise _Failure(_message(chunk.error))
        self.usage = chunk.usage or self.usage
        if not chunk.choices:
            return
        choice, delta = chunk.choices[0], chunk.choices[0].delta
        self.finish_reason = choice.finish_reason or self.finish_reason
        if chunk.usage and (self.running_count or not self.tokens):
            new, self.running_count = chunk.usage.completion_tokens - self.tokens, True
        else:  # the best guess is one token for each chunk that has text
            said = delta and (delta.content or delta.reasoning_content or delta.reasoning)
            new = 1 if choice.text or said else 0
        if new > 0:
            self.tokens += new
            self.arrivals.append((now, new))


async def run_load(workload: Workload, on_done: Callable[[], object] = lambda: None) -> Report:
    """Raises StartupError if the URL or the model list is unusable. Failed requests are counted."""
    base = _base_url(workload.url)
    headers = {"Content-Type": "application/json"}
    if workload.api_key:
        headers["Authorization"] = f"Bearer {workload.api_key.strip()}"
    chance = random.Random(workload.seed)
    answers: list[_Answer] = []
    errors: Counter[str] = Counter()
    slots = asyncio.Semaphore(workload.concurrency)
    url = base + ("/chat/completions" if workload.prompts == "chat" else "/completions")

    async def one(session: aiohttp.ClientSession, body: bytes) -> None:
        try:
            answers.append(await _ask(session, url, body))
        except (_Failure, aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
            errors[str(error) or type(error).__name__] += 1
        finally:
            slots.release()
            on_done()

    async with aiohttp.ClientSession(
        headers=headers,
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(total=workload.timeout),
    ) as session:
        model = workload.model or await _first_model(session, base)
        bodies = [_body(workload, model, chance) for _ in range(workload.requests)]
        start = due = time.perf_counter()
        async with asyncio.TaskGroup() as group:
            for body in bodies:
                if workload.rate:
                    await asyncio.sleep(due - time.perf_counter())
                    due += chance.expovariate(workload.rate)
                await slots.acquire()
                group.create_task(one(session, body))
        return _report(model, answers, errors, time.perf_counter() - start)


def _base_url(url: str) -> str:
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError
    except ValueError:
        raise StartupError(f"the URL must look like http://host:8000, not {url!r}") from None
    path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
    return f"{parts.scheme}://{parts.netloc}{path or '/v1'}"


async def _first_model(session: aiohttp.ClientSession, base: str) -> str:
    try:
        async with session.get(f"{base}/models") as response:
            await _check_status(response)
            return msgspec.json.decode(await response.read())["data"][0]["id"]
    except (_Failure, aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError) as error:
        reason = " ".join(str(error).split()) or type(error).__name__
        raise StartupError(f"cannot list the models of {base}: {reason}") from None


def _body(workload: Workload, model: str, chance: random.Random) -> bytes:
    body: dict[str, Any] = {
        "model": model,
        "max_tokens": workload.output_tokens,
        "temperature": workload.temperature,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if workload.extensions:
        body["ignore_eos"] = body["stream_options"]["continuous_usage_stats"] = True
    if workload.prompts == "tokens":
        body["prompt"] = chance.choices(range(workload.vocab_size), k=workload.input_tokens)
    else:
        text = " ".join(chance.choices(_WORDS.split(), k=workload.input_tokens))
        body |= (
            {"prompt": text}
            if workload.prompts == "text"
            else {"messages": [{"role": "user", "content": text}]}
        )
    return msgspec.json.encode(body)


async def _ask(session: aiohttp.ClientSession, url: str, body: bytes) -> _Answer:
    answer, rest, sent = _Answer(), b"", time.perf_counter()
    async with session.post(url, data=body) as response:
        await _check_status(response)
        async for data in response.content.iter_any():
            now = time.perf_counter() - sent
            *lines, rest = (rest + data).split(b"\n")
            for line in lines:
                if line.startswith(b"data:") and (payload := line[5:].strip()) not in (b"", b"[DONE]"):
                    answer.take(_decode_chunk(payload), now)
    if answer.finish_reason in (None, "abort", "error"):
        raise _Failure(f"the stream ended with the finish reason {answer.finish_reason}")
    if answer.usage is None:
        raise _Failure("the stream had no usage, so its tokens cannot be counted")
    return answer


async def _check_status(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        text = await response.text(errors="replace")
        try:
            text = _message(msgspec.json.decode(text)["error"])
        except (ValueError, LookupError, TypeError):
            text = " ".join(text.split())
        raise _Failure(f"HTTP {response.status}: {text[:300]}")


def _message(error: Any) -> str:
    return str(error.get("message", error) if isinstance(error, dict) else error)


def _report(model: str, answers: list[_Answer], errors: Counter[str], seconds: float) -> Report:
    first, second, per_token, per_chunk = [], [], [], []
    for answer in answers:
        if not answer.arrivals:
            continue
        (last, tokens), *later = answer.arrivals
        first.append(last)
        if tokens > 1 or later:
            second.append(last if tokens > 1 else later[0][0])
        for now, tokens in later:
            per_chunk.append(now - last)
            per_token += [(now - last) / tokens] * tokens
            last = now
    usages = [answer.usage for answer in answers if answer.usage]
    details = [usage.prompt_tokens_details for usage in usages if usage.prompt_tokens_details]
    output_tokens = sum(usage.completion_tokens for usage in usages)
    return Report(
        model=model,
        completed=len(answers),
        failed=errors.total(),
        errors=dict(errors.most_common()),
        seconds=seconds,
        input_tokens=sum(usage.prompt_tokens for usage in usages),
        cached_tokens=sum(each.cached_tokens or 0 for each in details),
        output_tokens=output_tokens,
        requests_per_second=len(answers) / seconds,
        output_tokens_per_second=output_tokens / seconds,
        first_token_ms=Spread.of(first),
        second_token_ms=Spread.of(second),
        inter_token_ms=Spread.of(per_token),
        inter_chunk_ms=Spread.of(per_chunk),
    )
