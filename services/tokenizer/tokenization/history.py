"""Rewrites a chat, as clients send it, into one that a template can write. What it can write stays as it is."""

import json
from collections.abc import Iterator
from itertools import count, groupby
from typing import Any, Protocol

from .template_traits import Message, Traits

_INSTRUCTIONS = ("system", "developer")


class CallFormat(Protocol):
    """How the model writes calls."""

    @property
    def call_id(self) -> str:
        """The ids that its templates expect, as a format string with `name` and `index`; "" if any will do."""

    @property
    def gap(self) -> str:
        """What stands between a message's text and its calls."""

    def write(self, calls: list[tuple[str, dict[str, Any]]]) -> str: ...


def fit(
    messages: list[Message], tools: list[dict[str, Any]], traits: Traits, form: CallFormat | None
) -> list[Message]:
    """All text must be escaped already, since this adds markup. Images keep their order."""
    if tools and form and not traits.tools:
        messages = _with_tool_list(messages, tools, form)
    messages = list(_with_results_by_their_calls(messages, traits, form))
    messages = [_answer(each, traits, form) if each["role"] == "assistant" else each for each in messages]
    messages = list(_in_known_roles(messages, traits))
    if not traits.empty_answers:
        messages = [each for each in messages[:-1] if not _is_empty_answer(each)] + messages[-1:]
    if traits.repeats_roles:
        return messages
    runs = groupby(messages, lambda each: each["role"] if _may_join(each) else object())
    return [_joined(list(run)) for _, run in runs]


def _with_tool_list(messages: list[Message], tools: list[dict[str, Any]], form: CallFormat) -> list[Message]:
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = form.write([("tool_name", {"parameter": "value"})])
    text = f"You can use these tools:\n{listed}\n\nTo call a tool, write exactly this form:\n{example}"
    note = {"role": "system", "content": text}
    if messages[0]["role"] in _INSTRUCTIONS:
        return [_joined([messages[0], note]), *messages[1:]]
    return [note, *messages]


def _with_results_by_their_calls(
    messages: list[Message], traits: Traits, form: CallFormat | None
) -> Iterator[Message]:
    """Most templates write no ids, so a result belongs to a call by its place alone."""
    turns: list[tuple[Message, list[Message]]] = []
    calling = None
    for message in messages:
        # A result may pass other messages to reach its call, unless that would change the order of images.
        if (
            message["role"] == "tool"
            and calling
            and (calling is turns[-1] or isinstance(message["content"], str))
        ):
            calling[1].append(message)
        else:
            turns.append((message, []))
            if message["role"] == "assistant":
                calling = turns[-1] if "tool_calls" in message else None
    numbers, style = count(), form.call_id if form else ""
    for message, results in turns:
        calls = message.get("tool_calls", [])
        places = {call["id"]: at for at, call in enumerate(calls)}
        if all(isinstance(each["content"], str) and each.get("tool_call_id") in places for each in results):
            results.sort(key=lambda each: places[each["tool_call_id"]])
        if style and calls:
            ids = [style.format(name=call["function"]["name"], index=next(numbers)) for call in calls]
            calls = [call | {"id": new} for call, new in zip(calls, ids, strict=True)]
            results = [
                each | {"tool_call_id": ids[places.get(each.get("tool_call_id"), min(at, len(ids) - 1))]}
                for at, each in enumerate(results)
            ]
            message = message | {"tool_calls": calls}
        elif style and message["role"] == "tool":  # its call has been trimmed from the history
            message = message | {"tool_call_id": style.format(name="tool", index=next(numbers))}
        if len(calls) > 1 and traits.calls and not traits.parallel_calls:
            for at, call in enumerate(calls):
                yield ({"role": "assistant", "content": ""} if at else message) | {"tool_calls": [call]}
                yield from results[at : at + 1]
            yield from results[len(calls) :]
        else:
            yield from (message, *results)


def _answer(message: Message, traits: Traits, form: CallFormat | None) -> Message:
    message = dict(message)
    if calls := message.get("tool_calls"):
        loses_text = message["content"] and not traits.content_beside_calls
        if traits.calls and not (loses_text and form and traits.lone_results):
            message["tool_calls"] = [_with_arguments(call, traits) for call in calls]
            if loses_text and isinstance(message["content"], str):  # only a thought can come before the calls
                thought = _joined([{"content": message.get("reasoning_content", "")}, message])["content"]
                message |= {"reasoning_content": thought, "content": ""}
        else:
            named = [(call["function"]["name"], _as_object(call["function"]["arguments"])) for call in calls]
            text = (
                form.write(named)
                if form
                else "\n".join(f"{name}({json.dumps(each, ensure_ascii=False)})" for name, each in named)
            )
            message = _joined([message, {"content": text}], form.gap if form else "\n")
            del message["tool_calls"]
    if thought := message.pop("reasoning_content", ""):
        if traits.thought_field == "content":
            message["content"] = [{"type": "thinking", "thinking": thought}, *as_parts(message["content"])]
        elif "tool_calls" in message and traits.content_beside_calls and not traits.thought_beside_content:
            message = _joined([message | {"content": thought}, message])
        else:
            message[traits.thought_field] = thought
    return message


def _with_arguments(call: dict[str, Any], traits: Traits) -> dict[str, Any]:
    """Arguments that a model cut short are no object. They stay text if the template takes that."""
    arguments = call["function"]["arguments"]
    if not traits.parsed_arguments:
        arguments = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    elif not traits.text_arguments:
        arguments = _as_object(arguments)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _as_object(arguments: Any) -> dict[str, Any]:
    return arguments if isinstance(arguments, dict) else {"arguments": arguments}


def _in_known_roles(messages: list[Message], traits: Traits) -> Iterator[Message]:
    """An instruction in the middle of a chat stays in its place, so that the prefix before it stays cached."""

    def known(role: str, roles: frozenset[str]) -> str:
        return next((each for each in (role, *_INSTRUCTIONS) if each in roles), "user")

    first = next((at for at, each in enumerate(messages) if each["role"] not in _INSTRUCTIONS), len(messages))
    if first > 1 and not traits.later_roles:
        messages = [_joined(messages[:first]), *messages[first:]]
    only_instructions = all(each["role"] in _INSTRUCTIONS for each in messages)
    ends_without_user = messages[-1]["role"] not in ("user", *_INSTRUCTIONS)
    after_calls = False
    for at, message in enumerate(messages):
        after_calls = "tool_calls" in message or (after_calls and message["role"] == "tool")
        if message["role"] in _INSTRUCTIONS:
            roles = traits.later_roles if at else traits.first_roles
            is_lost = (only_instructions and traits.needs_user) or (
                ends_without_user and not traits.system_without_user
            )
            yield message | {"role": "user" if is_lost else known(message["role"], roles)}
        elif message["role"] == "tool" and not (traits.results and (after_calls or traits.lone_results)):
            yield _joined([{"role": "user", "content": "The tool returned:"}, message], "\n")
        else:
            yield message


def _is_empty_answer(message: Message) -> bool:
    return message["role"] == "assistant" and not (message["content"] or "tool_calls" in message)


def _may_join(message: Message) -> bool:
    return message["role"] in ("user", "assistant") and "tool_calls" not in message


def _joined(messages: list[Message], gap: str = "\n\n") -> Message:
    """The first message, with the contents of all."""
    contents = [each["content"] for each in messages if each["content"]]
    if all(isinstance(each, str) for each in contents):
        return messages[0] | {"content": gap.join(contents)}
    parts = [part for each in contents for part in (*as_parts(gap), *as_parts(each))]
    return messages[0] | {"content": parts[1:]}


def as_parts(content: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content
