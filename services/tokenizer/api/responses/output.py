"""The items of a response's output. Each gives the events that stream it, and its final form."""

import io
from collections.abc import Iterator
from typing import Any, ClassVar, Protocol

import msgspec

from ...parsing.message import ToolCall
from ..openai.custom_tools import input_of
from .items import pack_thought
from .tools import Custom, OfferedTool

Event = tuple[str, dict[str, Any]]  # its type without `response.`, and its own fields


class OutputItem(Protocol):
    """An item's id and status are the response's to add."""

    @property
    def type(self) -> str: ...

    def opening_fields(self) -> dict[str, Any]:
        """The item before any of its content."""

    def opening(self) -> Iterator[Event]: ...

    def closing(self) -> Iterator[Event]: ...

    def fields(self) -> dict[str, Any]: ...


class TextItem:
    """An assistant message with one part."""

    type: ClassVar[str] = "message"

    def __init__(self) -> None:
        self._text = io.StringIO()
        self.logprobs: list[msgspec.Raw] = []

    def opening_fields(self) -> dict[str, Any]:
        return {"role": "assistant", "content": []}

    def opening(self) -> Iterator[Event]:
        yield "content_part.added", {"content_index": 0, "part": self._part()}

    def add(self, text: str, logprobs: list[msgspec.Raw]) -> Iterator[Event]:
        self._text.write(text)
        self.logprobs += logprobs
        yield "output_text.delta", {"content_index": 0, "delta": text, "logprobs": logprobs}

    def closing(self) -> Iterator[Event]:
        part = self._part()
        yield "output_text.done", {"content_index": 0, "text": part["text"], "logprobs": self.logprobs}
        yield "content_part.done", {"content_index": 0, "part": part}

    def fields(self) -> dict[str, Any]:
        return {"role": "assistant", "content": [self._part()]}

    def _part(self) -> dict[str, Any]:
        text = self._text.getvalue()
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": self.logprobs}


class ReasoningItem:
    """A thought. No model writes a summary of it, so a caller who asks for one gets the thought there too."""

    type: ClassVar[str] = "reasoning"

    def __init__(self, *, summary: bool, packed: bool) -> None:
        self._text = io.StringIO()
        self._summary = summary
        self._packed = packed

    def opening_fields(self) -> dict[str, Any]:
        return {"summary": [], "content": []}

    def opening(self) -> Iterator[Event]:
        yield "content_part.added", {"content_index": 0, "part": self._part("reasoning_text")}
        if self._summary:
            yield "reasoning_summary_part.added", {"summary_index": 0, "part": self._part("summary_text")}

    def add(self, text: str) -> Iterator[Event]:
        self._text.write(text)
        yield "reasoning_text.delta", {"content_index": 0, "delta": text}
        if self._summary:
            yield "reasoning_summary_text.delta", {"summary_index": 0, "delta": text}

    def closing(self) -> Iterator[Event]:
        text = self._text.getvalue()
        yield "reasoning_text.done", {"content_index": 0, "text": text}
        yield "content_part.done", {"content_index": 0, "part": self._part("reasoning_text")}
        if self._summary:
            yield "reasoning_summary_text.done", {"summary_index": 0, "text": text}
            yield "reasoning_summary_part.done", {"summary_index": 0, "part": self._part("summary_text")}

    def fields(self) -> dict[str, Any]:
        return {
            "summary": [self._part("summary_text")] if self._summary else [],
            "content": [self._part("reasoning_text")],
            "encrypted_content": pack_thought(self._text.getvalue()) if self._packed else None,
        }

    def _part(self, kind: str) -> dict[str, Any]:
        return {"type": kind, "text": self._text.getvalue()}


class CallItem:
    """A call of a function or a custom tool. It arrives whole, so it has one delta."""

    def __init__(self, call: ToolCall, offered: OfferedTool | None) -> None:
        """`offered` is None if the model has made the tool up."""
        self._head = {"call_id": call.id, "name": offered.tool.name if offered else call.name}
        if offered and offered.namespace:
            self._head["namespace"] = offered.namespace
        if offered and isinstance(offered.tool, Custom):
            self.type, self._field, self._value = "custom_tool_call", "input", input_of(call.arguments)
        else:
            self.type, self._field, self._value = "function_call", "arguments", call.arguments

    def opening_fields(self) -> dict[str, Any]:
        return self._head | {self._field: ""}

    def opening(self) -> Iterator[Event]:
        yield f"{self.type}_{self._field}.delta", {"delta": self._value}

    def closing(self) -> Iterator[Event]:
        yield f"{self.type}_{self._field}.done", {self._field: self._value}

    def fields(self) -> dict[str, Any]:
        return self._head | {self._field: self._value}
