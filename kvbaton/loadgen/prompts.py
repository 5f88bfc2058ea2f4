"""Makes the body of each request, with a random prompt."""

from hashlib import shake_128
from typing import Any

import msgspec
import numpy as np

from .workload import Request, Workload

# Each is one token in common vocabularies, with or without a space before it.
_WORDS = """
the of and to in is that for it as with was on be by at this have from or one had not but what all were
when we there can an your which their said if do will each about how up out them then she many some so
these would other into has more her two like him see time could no make than first been its who now
people my made over did down only way find use may water long little very after words called just where
most know
"""


def make_body(workload: Workload, model: str, request: Request, index: int) -> bytes:
    body: dict[str, Any] = {
        "model": model,
        "max_tokens": request.output_tokens,
        "temperature": workload.temperature,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if workload.extensions:
        body["ignore_eos"] = body["stream_options"]["continuous_usage_stats"] = True
    numbers = _numbers(f"{workload.seed}/{workload.salt}", request, index)
    if workload.prompts == "tokens":
        body["prompt"] = (numbers % workload.vocab_size).tolist()
    else:
        words = _WORDS.split()
        text = " ".join([words[number] for number in (numbers % len(words)).tolist()])
        body |= (
            {"prompt": text}
            if workload.prompts == "text"
            else {"messages": [{"role": "user", "content": text}]}
        )
    return msgspec.json.encode(body)


def _numbers(key: str, request: Request, index: int) -> np.ndarray:
    """A random number for each token. They are hashes of the blocks' ids, so no block needs to be stored."""
    parts = [(f"block {block}", request.block_tokens) for block in request.blocks]
    parts.append((f"request {index}", max(0, request.input_tokens - len(parts) * request.block_tokens)))
    data = b"".join(shake_128(f"{key}/{name}".encode()).digest(4 * tokens) for name, tokens in parts)
    return np.frombuffer(data, "<u4", request.input_tokens)
