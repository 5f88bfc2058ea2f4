"""/v1/messages: a sequence's output as a message, or as the events that build one."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from ...model_info import ModelInfo
from ...outputs.delta import Delta, SequenceState
from ...parsing.message import ToolCall
from ...protocol.resume import CallIdentity
from ..http import json_body
from ..http.encoding import named_event
from ..http.keep_alive import KeepAlive
from .body import UNSUPPORTED, MessagesBody
from .request import request_of
from .signature import sign

Event = dict[str, Any]
_PING = {"type": "ping"}
# An aborted turn is unfinished, and the client can continue it by sending it back.
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use", "abort": "pause_turn"}


class Message:
    """The `Generation` for one call to /v1/messages."""

    def __init__(self, model: ModelInfo, data: bytes, request_id: str, identity: CallIdentity) -> None:
        body = json_body.convert(json_body.parse(data), MessagesBody, UNSUPPORTED)
        self.requests, self.stream = [request_of(body, request_id)], body.stream
        self._max_tokens = body.max_tokens
        self._hides_thought = body.thinking is not None and body.thinking.display == "omitted"
        self._head: dict[str, Any] = {
            # Not the request's id: callers may repeat that, and Claude Code merges messages that share an id.
            "id": f"msg_{identity.derive(16, 'message').hex()}",
            "type": "message",
            "role": "assistant",
            "model": body.model or model.name,
        }
        self._blocks = _BlockEvents(self._hides_thought)
        self._keep_alive = KeepAlive(lambda: named_event(_PING))

    def response(self, outputs: list[Delta]) -> dict[str, Any]:
        (output,) = outputs
        content = []
        if thought := output.reasoning:
            shown, hidden = ("", thought) if self._hides_thought else (thought, "")
            content.append({"type": "thinking", "thinking": shown, "signature": sign(hidden)})
        content += [
            {"type": "text", "text": part}
            if isinstance(part, str)
            else _tool_use(part, msgspec.Raw(part.arguments))
            for part in output.text_and_calls()
        ]
        return self._head | {"content": content, **self._stop(output), "usage": _usage(output)}

    def events(self, delta: Delta) -> Iterable[bytes]:
        return [self._keep_alive.fill(b"".join(map(named_event, self._events(delta))))]

    def last_events(self, sequences: list[SequenceState]) -> bytes:
        return named_event({"type": "message_stop"})

    def _events(self, delta: Delta) -> Iterator[Event]:
        if delta.is_first:
            message: dict[str, Any] = self._head | {"content": [], "stop_reason": None, "stop_sequence": None}
            yield {"type": "message_start", "message": message | {"usage": _usage(delta)}}
            yield _PING
        yield from self._blocks.add(delta)
        if delta.finish_reason:
            yield from self._blocks.close()
            yield {"type": "message_delta", "delta": self._stop(delta), "usage": _usage(delta)}

    def _stop(self, last: Delta) -> dict[str, Any]:
        reason, stop_string = _STOP_REASONS[last.finish_reason or "stop"], last.sequence.stop_string
        if reason == "end_turn" and stop_string:
            return {"stop_reason": "stop_sequence", "stop_sequence": stop_string}
        if reason == "max_tokens" and last.completion_tokens < self._max_tokens:
            reason = "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": None}


class _BlockEvents:
    """Opens, fills and closes a stream's content blocks. One is open at a time."""

    def __init__(self, hides_thought: bool) -> None:
        self._hides_thought = hides_thought
        self._hidden = bytearray()  # the open block's thought, which leaves in its signature
        self._open = ""  # its type
        self._index = -1

    def add(self, delta: Delta) -> Iterator[Event]:
        if delta.reasoning:
            yield from self._enter({"type": "thinking", "thinking": "", "signature": ""})
            if self._hides_thought:
                self._hidden += delta.reasoning.encode()
            else:
                yield self._delta("thinking_delta", thinking=delta.reasoning)
        for part in delta.text_and_calls():
            if isinstance(part, str):
                yield from self._enter({"type": "text", "text": ""})
                yield self._delta("text_delta", text=part)
            else:
                yield from self._enter(_tool_use(part, {}))
                yield self._delta("input_json_delta", partial_json=part.arguments)
                yield from self.close()

    def close(self) -> Iterator[Event]:
        if self._open == "thinking":
            yield self._delta("signature_delta", signature=sign(self._hidden.decode()))
            self._hidden.clear()
        if self._open:
            yield {"type": "content_block_stop", "index": self._index}
        self._open = ""

    def _enter(self, block: dict[str, Any]) -> Iterator[Event]:
        """Start this block, unless one of its type is open."""
        if self._open != block["type"]:
            yield from self.close()
            self._open = block["type"]
            self._index += 1
            yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _delta(self, kind: str, **content: str) -> Event:
        return {"type": "content_block_delta", "index": self._index, "delta": {"type": kind, **content}}


def _tool_use(call: ToolCall, arguments: Any) -> dict[str, Any]:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def _usage(delta: Delta) -> dict[str, Any]:
    """Clients add up the three counts of input. Writing to the cache has no cost of its own here."""
    sequence = delta.sequence
    return {
        "input_tokens": len(sequence.prompt) - sequence.cached_tokens,
        "cache_read_input_tokens": sequence.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": delta.completion_tokens,
        "output_tokens_details": {"thinking_tokens": sequence.reasoning_tokens},
    }
