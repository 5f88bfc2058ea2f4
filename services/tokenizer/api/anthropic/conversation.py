"""A Messages request's system prompt and content blocks, as the messages that chat templates take."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec

from ...protocol.request import chat_message, chat_tool_call, invalid
from ..http.ignored import ignore
from . import body, signature
from .tools import Toolbox

# Claude Code begins its system prompt with this line for Anthropic's servers. It differs between conversations, and
# in some versions between turns, so nothing after it would come from the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")
Part = dict[str, Any]  # as in `Chat`; an image's also has its `field`


class Conversation:
    """Converts the messages, and tells the toolbox which tools they load and withdraw."""

    def __init__(self, system: str | list[body.TextBlock], turns: list[body.Turn], toolbox: Toolbox) -> None:
        self.messages: list[dict[str, Any]] = []
        self.field_names: dict[str, str] = {}  # of the images, whose places change
        self._toolbox = toolbox
        self._add_system(system, "system")
        last_user = max((at for at, turn in enumerate(turns) if isinstance(turn, body.UserTurn)), default=0)
        for index, turn in enumerate(turns):
            field = f"messages[{index}].content"
            if isinstance(turn, body.UserTurn):
                self._add_user(turn, field)
            elif isinstance(turn, body.AssistantTurn):
                self._add_assistant(turn, field)
            elif turn.clear_at == "never" or index > last_user:
                self._add_system(turn.content, field)
        self.has_prefill = self._settle_prefill()

    def _add_system(self, content: str | Sequence[Any], field: str) -> None:
        texts = []
        for block, place in _blocks(content, field):
            match block:
                case body.TextBlock():
                    texts.append(_BILLING_LINE.sub("", block.text))
                case body.ToolRemovalBlock():
                    self._toolbox.withdraw(block.tool.name)
                case body.ToolAdditionBlock(tool=body.ToolName(name=name)):
                    self._toolbox.offer(name)
                case body.ToolAdditionBlock(tool=body.ToolDefinition(definition=tool)):
                    self._toolbox.declare(tool, f"{place}.tool.definition")
                    self._toolbox.offer(tool.name)
        if any(texts):
            self._add("system", map(_text, filter(None, texts)))

    def _add_user(self, turn: body.UserTurn, field: str) -> None:
        """Results come first, since templates want them right after their calls."""
        parts: list[Part] = []
        earlier = len(self.messages)
        for block, place in _blocks(turn.content, field):
            if isinstance(block, body.ToolResultBlock):
                failed = [_text("Error:")] * (block.is_error or block.status == "failed")
                result = self._all_parts(block.content, f"{place}.content")
                self._add("tool", [*failed, *result], tool_call_id=block.tool_use_id)
            else:
                parts += self._parts(block, place)
        if parts or len(self.messages) == earlier:
            self._add("user", parts)

    def _add_assistant(self, turn: body.AssistantTurn, field: str) -> None:
        texts, thoughts, calls = [], [], []
        for block, place in _blocks(turn.content, field):
            match block:
                case body.TextBlock():
                    texts.append(block.text)
                case body.ThinkingBlock():
                    thoughts.append(block.thinking or _hidden_thought(block, place))
                case body.ToolUseBlock():
                    arguments = msgspec.json.encode(block.input).decode()
                    calls.append(chat_tool_call(block.id, block.name, arguments))
                case body.RedactedThinkingBlock():
                    ignore(f"{place}.type=redacted_thinking")
        # The blocks of a response are pieces of one output, so nothing goes between them.
        self._add("assistant", [_text("".join(texts))], reasoning_content="".join(thoughts), tool_calls=calls)

    def _settle_prefill(self) -> bool:
        """Whether the model continues the last message. An empty one asks for a new turn."""
        if self.messages and self.messages[-1] == {"role": "assistant", "content": ""}:
            self.messages.pop()
            return False
        last = self.messages[-1] if self.messages else {}
        return last.get("role") == "assistant" and bool(last["content"]) and "tool_calls" not in last

    def _add(self, role: str, parts: Iterable[Part], **optional: Any) -> None:
        content = list(parts)
        for index, part in enumerate(content):
            if "field" in part:
                self.field_names[f"messages[{len(self.messages)}].content[{index}]"] = part.pop("field")
        self.messages.append(chat_message(role, content, **optional))

    def _all_parts(self, content: str | Sequence[Any], field: str) -> list[Part]:
        return [part for block, place in _blocks(content, field) for part in self._parts(block, place)]

    def _parts(self, block: body.Content, field: str) -> list[Part]:
        match block:
            case body.TextBlock():
                return [_text(block.text)]
            case body.ImageBlock(source=source):
                url = source.url if isinstance(source, body.UrlSource) else f"data:;base64,{source.data}"
                return [{"type": "image", "image": url, "field": field}]
            case body.DocumentBlock(source=source):
                content = source.data if isinstance(source, body.TextSource) else source.content
                parts = self._all_parts(content, f"{field}.source.content")
                return _enclosed("document", parts, title=block.title, context=block.context)
            case body.SearchResultBlock():
                parts = self._all_parts(block.content, f"{field}.content")
                return _enclosed("search_result", parts, title=block.title, source=block.source)
            case body.ToolReferenceBlock():
                self._toolbox.offer(block.tool_name)
                return [_text(f"The tool {block.tool_name} can now be called.")]


def _blocks(content: str | Sequence[Any], field: str) -> Iterator[tuple[Any, str]]:
    """Each block with the name of its field. A string stands for one text block."""
    if isinstance(content, str):
        yield body.TextBlock(content), field
    else:
        yield from ((block, f"{field}[{index}]") for index, block in enumerate(content))


def _text(text: str) -> Part:
    return {"type": "text", "text": text}


def _enclosed(tag: str, parts: list[Part], **labels: str) -> list[Part]:
    head = [_text(f"<{name}>{text}</{name}>") for name, text in labels.items() if text]
    return [_text(f"<{tag}>"), *head, *parts, _text(f"</{tag}>")]


def _hidden_thought(block: body.ThinkingBlock, field: str) -> str:
    try:
        return signature.hidden_thought(block.signature)
    except ValueError:
        raise invalid(f"{field}.signature", "is damaged; send the block back as it came") from None
