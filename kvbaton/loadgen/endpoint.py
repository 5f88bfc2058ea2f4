"""The HTTP calls to an OpenAI-compatible endpoint."""

import time
from urllib.parse import urlsplit

import aiohttp
import msgspec

from ..errors import StartupError
from .answer import Answer, Failure, error_message
from .workload import Workload


class _Model(msgspec.Struct):
    id: str
    max_model_len: int | None = None


class _Models(msgspec.Struct):
    data: list[_Model]


def open_session(workload: Workload) -> aiohttp.ClientSession:
    headers = {"Content-Type": "application/json"}
    if workload.api_key:
        headers["Authorization"] = f"Bearer {workload.api_key.strip()}"
    # Connections would idle between arrivals, and a server may close one just as it is used again.
    connector = aiohttp.TCPConnector(limit=0, force_close=workload.open_loop)
    timeout = aiohttp.ClientTimeout(total=workload.timeout)
    return aiohttp.ClientSession(headers=headers, connector=connector, timeout=timeout)


def base_url(url: str) -> str:
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError
    except ValueError:
        raise StartupError(f"the URL must look like http://host:8000, not {url!r}") from None
    path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
    return f"{parts.scheme}://{parts.netloc}{path or '/v1'}"


async def find_model(session: aiohttp.ClientSession, workload: Workload) -> tuple[str, int | None]:
    """The model's name, and its context length if that is known."""
    name, base = workload.model, base_url(workload.url)
    # With a rate, a server that is down would otherwise be sent requests for the whole run.
    if name and not workload.rate and (workload.context_length or not workload.lengths_vary):
        return name, workload.context_length
    try:
        async with session.get(f"{base}/models") as response:
            await _check_status(response)
            models = msgspec.json.decode(await response.read(), type=_Models).data
        if not (models := [each for each in models if each.id == name or not name]):
            raise Failure("there are none")
    except (Failure, aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
        if name and not isinstance(error, aiohttp.ClientConnectorError):
            return name, workload.context_length  # an endpoint need not list its models
        reason = " ".join(str(error).split()) or type(error).__name__
        raise StartupError(f"cannot list the models of {base}: {reason}") from None
    return models[0].id, workload.context_length or models[0].max_model_len


async def ask(session: aiohttp.ClientSession, url: str, body: bytes, answer: Answer) -> None:
    """Send one request, and fill in its answer."""
    rest, sent = b"", time.perf_counter()
    async with session.post(url, data=body) as response:
        await _check_status(response)
        async for data in response.content.iter_any():
            now = time.perf_counter() - sent
            *lines, rest = (rest + data).split(b"\n")
            for line in lines:
                if line.startswith(b"data:") and (payload := line[5:].strip()) not in (b"", b"[DONE]"):
                    answer.take(payload, now)
    if answer.finish_reason in (None, "abort", "error"):
        raise Failure(f"the stream ended with the finish reason {answer.finish_reason}")
    if answer.usage is None:
        raise Failure("the stream had no usage, so its tokens cannot be counted")


async def _check_status(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        text = await response.text(errors="replace")
        try:
            text = error_message(msgspec.json.decode(text)["error"])
        except (ValueError, LookupError, TypeError):
            text = " ".join(text.split())
        raise Failure(f"HTTP {response.status}: {text[:300]}")
