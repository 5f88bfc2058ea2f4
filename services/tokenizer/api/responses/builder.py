"""Builds a response from a sequence's deltas, with the numbered events that stream it."""

import time
from collections.abc import Iterable
from itertools import islice
from typing import Any

import grpc
import msgspec

from kvbaton.errors import RequestError

from ...admission.budget import Account
from ...outputs.delta import Delta, SequenceState
from ...protocol.resume import CallIdentity
from ..http.encoding import named_event
from ..openai.logprobs import chat_logprobs
from . import ids
from .body import ResponseBody
from .output import CallItem, Event, OutputItem, ReasoningItem, TextItem
from .tools import Hosted, OfferedTool

Response = dict[str, Any]
# A response's own error has a short list of codes.
_ERROR_CODES = {
    grpc.StatusCode.INVALID_ARGUMENT: "invalid_prompt",
    grpc.StatusCode.RESOURCE_EXHAUSTED: "rate_limit_exceeded",
}
# The fields of a request that its response repeats.
_ECHOED = (
    *("instructions", "previous_response_id", "truncation", "parallel_tool_calls"),
    *("temperature", "top_p", "max_output_tokens", "top_logprobs", "text", "reasoning", "background"),
    *("metadata", "user", "safety_identifier", "prompt_cache_key"),
)
_LOGPROB_OVERHEAD_BYTES = 96  # of the objects that hold one token's JSON


def lifecycle_event(response: Response, number: int, kind: str = "") -> bytes:
    """An event with the whole response. The API has no event for a cancelled one, so that counts as incomplete."""
    kind = kind or response["status"].replace("cancelled", "incomplete")
    return named_event({"type": f"response.{kind}", "sequence_number": number, "response": response})


def failed(response: Response, message: str, code: str = "server_error") -> Response:
    error = {"code": code, "message": message}
    return response | {"status": "failed", "error": error, "completed_at": None, "incomplete_details": None}


def new_response(body: ResponseBody, model: str, identity: CallIdentity, *, store: bool) -> Response:
    """A response that has no output yet. Most of it repeats the request."""
    return {
        "id": ids.new_response_id(identity),
        "object": "response",
        "created_at": int(identity.started),
        "completed_at": None,
        "model": body.model or model,
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "output": [],
        "usage": None,
        "store": store,
        "tools": [tool for tool in body.tools if not isinstance(tool, Hosted)],
        "tool_choice": body.tool_choice or "auto",
    } | {name: getattr(body, name) for name in _ECHOED}


class ResponseBuilder:
    """Give it every delta in order, and take the events that they make."""

    def __init__(
        self, response: Response, body: ResponseBody, tools: dict[str, OfferedTool], first_number: int = 0
    ) -> None:
        """`first_number` is for a resumed stream, whose client has all events before that one."""
        self.response = response
        self.num_events = first_number
        self.streams = body.stream
        self._summary = body.reasoning.summary is not None
        self._packed = "reasoning.encrypted_content" in body.include
        self._tools = tools
        self._events: list[bytes] = []
        self._done: list[dict[str, Any]] = []
        self._open: OutputItem | None = None
        self._place: dict[str, Any] = {}  # of the open item, as its events give it
        self._logprobs: list[msgspec.Raw] = []  # of tokens whose text has not come yet
        self._reasoning_tokens = 0
        self._silent = not self.streams
        if not first_number:
            self._announce("created")
            self._announce("in_progress")

    def add(self, delta: Delta, account: Account) -> None:
        self._silent = delta.replayed or not self.streams
        self._note_logprobs(delta, account)
        if delta.reasoning:
            if not isinstance(item := self._open, ReasoningItem):
                self._begin(item := ReasoningItem(summary=self._summary, packed=self._packed))
            self._emit(item.add(delta.reasoning))
        for part in delta.text_and_calls():
            if isinstance(part, str):
                if not isinstance(item := self._open, TextItem):
                    self._begin(item := TextItem())
                self._emit(item.add(part, self._logprobs))
            else:
                self._begin(CallItem(part, self._tools.get(part.name)))
                self._end_item("completed")
            self._logprobs = []
        if delta.finish_reason:
            if self._logprobs and isinstance(self._open, TextItem):
                self._emit(self._open.add("", self._logprobs))
            self._finish(delta)

    def fail(self, error: RequestError) -> None:
        """The output so far stays in the response. An open item gets no more events, or Codex would keep it."""
        code = _ERROR_CODES.get(error.code, "server_error")
        cut_off = [self._head(self._open, "incomplete") | self._open.fields()] if self._open else []
        self.response = failed(self.response, error.message, code) | {"output": self._done + cut_off}

    def take_events(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)

    def next_number(self) -> int:
        self.num_events += 1
        return self.num_events - 1

    def state_event(self) -> bytes:
        """While the response runs, this keeps a stream alive: Codex does not count comments. Later it ends one."""
        return lifecycle_event(self.response, self.next_number())

    def _finish(self, delta: Delta) -> None:
        status = {"length": "incomplete", "abort": "cancelled"}.get(str(delta.finish_reason), "completed")
        answered = isinstance(self._open, TextItem) or any(item["type"] != "reasoning" for item in self._done)
        if status == "completed" and not answered:
            self._begin(TextItem())  # clients look for a message, even an empty one
        self._end_item("completed" if status == "completed" else "incomplete")
        self.response = self.response | {
            "status": status,
            "completed_at": int(time.time()) if status == "completed" else None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": self._done,
            "usage": _usage(delta.sequence),
        }

    def _begin(self, item: OutputItem) -> None:
        self._end_item("completed")
        index = len(self._done)
        self._open = item
        self._place = {"item_id": ids.output_id(item.type, self.response["id"], index), "output_index": index}
        self._emit_item("added", self._head(item, "in_progress") | item.opening_fields())
        self._emit(item.opening())

    def _end_item(self, status: str) -> None:
        if item := self._open:
            self._emit(item.closing())
            self._done.append(self._head(item, status) | item.fields())
            self._emit_item("done", self._done[-1])
            self._open = None

    def _head(self, item: OutputItem, status: str) -> dict[str, Any]:
        return {"id": self._place["item_id"], "type": item.type, "status": status}

    def _announce(self, kind: str) -> None:
        if not self._silent:
            self._events.append(lifecycle_event(self.response, self.next_number(), kind))

    def _emit_item(self, step: str, item: dict[str, Any]) -> None:
        self._write(f"output_item.{step}", {"output_index": self._place["output_index"], "item": item})

    def _emit(self, events: Iterable[Event]) -> None:
        for kind, fields in events:
            self._write(kind, self._place | fields)

    def _write(self, kind: str, fields: dict[str, Any]) -> None:
        if not self._silent:
            head = {"type": f"response.{kind}", "sequence_number": self.next_number()}
            self._events.append(named_event(head | fields))

    def _note_logprobs(self, delta: Delta, account: Account) -> None:
        """Only text has logprobs in this API, so those of the thought are left out."""
        if formatter := delta.sequence.formatter:
            if thought := delta.sequence.reasoning_tokens - self._reasoning_tokens:
                self._reasoning_tokens += thought
                self._logprobs = []
            entries = islice(chat_logprobs(formatter, delta)["content"], thought, None)
            encoded = [msgspec.Raw(msgspec.json.encode(entry)) for entry in entries]
            account.grow(sum(len(each) + _LOGPROB_OVERHEAD_BYTES for each in encoded))
            self._logprobs += encoded


def _usage(sequence: SequenceState) -> dict[str, Any]:
    return {
        "input_tokens": len(sequence.prompt),
        "input_tokens_details": {"cached_tokens": sequence.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": sequence.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": sequence.reasoning_tokens},
        "total_tokens": len(sequence.prompt) + sequence.completion_tokens,
    }
