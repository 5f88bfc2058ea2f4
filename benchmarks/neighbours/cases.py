"""What is sent: requests that are known to hurt servers, then the largest along each limit."""

import asyncio
import base64
import gzip
import io
import json
from collections.abc import Awaitable, Callable
from typing import Any, Literal, NamedTuple

import grpc
from PIL import Image

from kvbaton.v1 import inference_pb2 as pb

from .models import CONTEXT, TEXT, VISION, VOCABULARY
from .sender import Sender

MIB = 2**20
BODY = 16 * MIB - 1000


class Case(NamedTuple):
    """A heavy request, and how the server should answer it."""

    name: str
    expected: Literal["served", "refused", "any"]  # "any" still allows no failure of the server
    send: Callable[[Sender], Awaitable[str | list[str]]]
    model: str = TEXT


def ids(count: int, start: int = 1000) -> list[int]:
    return [1000 + (start + index) % (VOCABULARY - 1000) for index in range(count)]


def schema(characters: int) -> dict[str, Any]:
    """Of about this size, as compact JSON."""
    field = {"type": "integer", "description": "d" * 950}
    return {"type": "object", "properties": {f"field{index}": field for index in range(characters // 1000)}}


def tools(count: int) -> list[dict[str, Any]]:
    parameters = {"type": "object", "properties": {"a": {"type": "string"}}}
    return [
        {"type": "function", "function": {"name": f"f{index}", "parameters": parameters, "strict": True}}
        for index in range(count)
    ]


def image(width: int, height: int, mode: str = "RGB", kind: str = "PNG", **options: Any) -> dict[str, Any]:
    Image.new(mode, (width, height)).save(file := io.BytesIO(), kind, **options)
    return {
        "type": "image_url",
        "image_url": "data:image/x;base64," + base64.b64encode(file.getvalue()).decode(),
    }


def many(count: int, send: Callable[[], Awaitable[str]]) -> Awaitable[list[str]]:
    return asyncio.gather(*(send() for _ in range(count)))


def copies(count: int, s: Sender, path: str, body: Any) -> Awaitable[list[str]]:
    data = json.dumps(body, separators=(",", ":")).encode()
    return many(count, lambda: s.post(path, data))


async def long_session(s: Sender) -> list[str]:
    session = await s.open_session()
    return [await s.chat("a", session_id=session, parent_turn="root", n=128, max_tokens=1) for _ in range(8)]


def labelled(label: Any) -> dict[str, Any]:
    return {"prompt": "a", "max_tokens": 4, "metadata": {"label": label}}


_AMBIGUOUS = {"temperature": 0, "logit_bias": {"45855": 100}, "ebnf": "root ::= s\ns ::= s s | [#]"}
_ECHO_LOGPROBS = {"echo": True, "logprobs": 128}
_STOPS = [f"{index:04}" * 256 for index in range(64)]
_BIAS = {str(token): 1 for token in range(4096)}
_HELLO = {"role": "user", "content": "Hello"}
_COMPLETIONS = "/v1/completions"

KNOWN = [
    Case("an ambiguous grammar, 254 samples", "any", lambda s: s.complete(["x", "y"], n=127, **_AMBIGUOUS)),
    Case("a 1x1 PNG, n 128", "served", lambda s: s.chat([image(1, 1)], n=128), VISION),
    Case(
        "2,000 tokens, echo, logprobs 128, n 128",
        "refused",
        lambda s: s.complete(ids(2000), n=128, **_ECHO_LOGPROBS),
    ),
    Case(
        "2,048 prompts, one 240 KB schema",
        "served",
        lambda s: s.complete(["a"] * 2048, json_schema=schema(240_000)),
    ),
    Case(
        "a batch of 8 million empty requests",
        "refused",
        lambda s: s.call("GenerateBatch", b"\n\0" * 8_000_000),
    ),
    Case(
        "a gzip of 1 GiB to /health",
        "served",
        lambda s: s.post("/health", gzip.compress(bytes(16 * MIB)) * 64, "GET", Content_Encoding="gzip"),
    ),
    Case("60 HTTP uploads that never finish", "any", lambda s: many(60, lambda: s.stall("http", BODY, 10))),
    Case("60 gRPC uploads that never finish", "any", lambda s: many(60, lambda: s.stall("grpc", BODY, 15))),
    Case(
        "16 requests of n 128",
        "served",
        lambda s: many(16, lambda: s.complete("a", n=128, max_tokens=16, ignore_eos=True)),
    ),
    Case(
        "256 requests of n 8",
        "served",
        lambda s: many(256, lambda: s.complete("a", n=8, max_tokens=16, ignore_eos=True)),
    ),
    Case("a million emoji", "refused", lambda s: s.complete("\U0001f30d" * 10**6)),
    Case(
        "2,048 long prompts, the last one bad", "refused", lambda s: s.complete(["a b " * 2000] * 2047 + [""])
    ),
    Case("a body of 8 million values", "refused", lambda s: s.post(_COMPLETIONS, labelled([0] * 8_000_000))),
    Case(
        "a gzip of 1 GiB as a body",
        "refused",
        lambda s: s.post(_COMPLETIONS, gzip.compress(bytes(1024 * MIB), 1), Content_Encoding="gzip"),
    ),
    Case(
        "a gzip of 1 GiB as a message",
        "refused",
        lambda s: s.call("Generate", bytes(1024 * MIB), compression=grpc.Compression.Gzip),
    ),
    Case(
        "8 images that overflow the context",
        "refused",
        lambda s: s.chat([image(8000, 8000, "1")] * 8),
        VISION,
    ),
]
LARGEST = [
    Case("body: 16 MiB", "served", lambda s: s.post(_COMPLETIONS, labelled("a" * BODY))),
    Case("body: 16 MiB, 60 at once", "any", lambda s: copies(60, s, _COMPLETIONS, labelled("a" * BODY))),
    Case("body: 100,000 arrays", "served", lambda s: s.post(_COMPLETIONS, labelled([[]] * 99_990))),
    Case(
        "body: 400,000 fields",
        "served",
        lambda s: s.post(_COMPLETIONS, labelled({f"key {index}": 0 for index in range(399_990)})),
    ),
    Case("body: 2,200,000 values", "served", lambda s: s.post(_COMPLETIONS, labelled([0.1234] * 2_199_990))),
    Case("prompt: the whole context", "served", lambda s: s.complete(ids(CONTEXT - 4))),
    Case(
        "prompt: 1,048,576 characters",
        "served",
        lambda s: s.post("/tokenize", {"prompt": "a " * (MIB // 2 - 1)}),
    ),
    Case("chat: 8,192 messages", "served", lambda s: s.post("/tokenize", {"messages": [_HELLO] * 8192})),
    Case("detokenize: 524,288 ids", "served", lambda s: s.post("/detokenize", {"tokens": ids(2**19)})),
    Case(
        "batch: 2,048 prompts, 2 million tokens",
        "served",
        lambda s: s.complete([ids(1024)] * 2048, max_tokens=1),
    ),
    Case(
        "batch: the same over gRPC",
        "served",
        lambda s: s.call(
            "GenerateBatch",
            pb.GenerateBatchRequest(requests=[pb.GenerateRequest(token_ids=ids(1024), max_tokens=1)] * 2048),
        ),
    ),
    Case(
        "batch: 2,048 texts to embed",
        "served",
        lambda s: s.post("/v1/embeddings", {"input": ["a b " * 50] * 2048}),
    ),
    Case(
        "n 128 of the whole context, echoed",
        "served",
        lambda s: s.complete(ids(CONTEXT - 4, 5), n=128, echo=True),
    ),
    Case(
        "64 stop strings, 1,024 stop tokens, 2,048 prompts",
        "served",
        lambda s: s.complete(["a"] * 2048, stop=_STOPS, stop_token_ids=ids(1024), min_tokens=4),
    ),
    Case("4,096 biases, 2,048 prompts", "served", lambda s: s.complete(["a"] * 2048, logit_bias=_BIAS)),
    Case(
        "grammar: 262,144 characters", "served", lambda s: s.complete("a", n=128, json_schema=schema(260_000))
    ),
    Case(
        "128 strict tools", "served", lambda s: s.chat("a", tools=tools(128), tool_choice="required", n=128)
    ),
    Case("answer: 256 MiB of logprobs", "served", lambda s: s.complete(ids(2000), n=31, **_ECHO_LOGPROBS)),
    Case(
        "answer: the same, streamed",
        "served",
        lambda s: s.complete(ids(2000), n=31, stream=True, **_ECHO_LOGPROBS),
    ),
    Case(
        "answer: 128 MiB of logprobs over gRPC",
        "served",
        lambda s: s.call(
            "Generate",
            pb.GenerateRequest(token_ids=ids(2000), max_tokens=4, n=15, logprobs=128, prompt_logprobs_from=0),
        ),
    ),
    Case(
        "answer: 256 listed tokens, 128 streams",
        "served",
        lambda s: s.chat(
            "a",
            n=128,
            max_tokens=32,
            stream=True,
            logprobs=True,
            top_logprobs=128,
            logprob_token_ids=ids(128),
        ),
    ),
    Case("answer: 256 MiB of states", "served", lambda s: s.complete(ids(4000), n=128, hidden_states_from=0)),
    Case(
        "prompt embeddings: the whole context",
        "served",
        lambda s: s.call(
            "Generate",
            pb.GenerateRequest(prompt_embeddings=bytes(4 * 32 * (CONTEXT - 4)), max_tokens=4, n=128),
        ),
    ),
    Case("session: 1,024 turns", "served", long_session),
    Case("images: 7 of 17 tiles, n 128", "served", lambda s: s.chat([image(9, 9)] * 7, n=128), VISION),
    Case("images: 64 requests at once", "served", lambda s: many(64, lambda: s.chat([image(9, 9)])), VISION),
    Case(
        "images: 4 PNGs of 64 million pixels",
        "served",
        lambda s: s.chat([image(8000, 8000, "RGBA")] * 4),
        VISION,
    ),
    Case(
        "images: 4 JPEGs of 64 million pixels",
        "served",
        lambda s: s.chat([image(8000, 8000, "RGB", "JPEG", progressive=True)] * 4),
        VISION,
    ),
    Case(
        "images: 4 WebPs of 32 million pixels",
        "served",
        lambda s: s.chat([image(8000, 4000, "RGBA", "WEBP", lossless=True)] * 4),
        VISION,
    ),
    Case("images: 65,535 pixels a side", "served", lambda s: s.chat([image(65535, 976, "1")]), VISION),
]
CASES = [*KNOWN, *LARGEST]
