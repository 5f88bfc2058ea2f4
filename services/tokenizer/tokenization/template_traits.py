"""Finds out which chats a template can write, by rendering small ones and looking for their words."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]
# It takes the messages, and variables such as `tools`. It gives "" if the template raises.
Render = Callable[..., str]
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


@dataclass(frozen=True)
class Traits:
    """What a template writes. It would drop, misplace or refuse the rest."""

    first_roles: frozenset[str]  # of "system" and "developer", those that may start a chat
    later_roles: frozenset[str]  # and those that may come later
    system_without_user: bool  # it writes a system message if the chat does not end with a user's
    repeats_roles: bool  # two messages in a row may have one role
    empty_answers: bool
    needs_user: bool
    tools: bool
    bare_tools: bool  # a tool needs no description and no parameters
    definitions: bool  # it shows what a `$ref` points to
    any_defaults: bool  # an enum's default need not be a string
    optionals: bool  # it shows the other choice of an `anyOf` with null
    type_lists: bool
    calls: bool
    parsed_arguments: bool  # it takes a call's arguments as an object
    text_arguments: bool  # it takes them as JSON text
    parallel_calls: bool
    content_beside_calls: bool
    results: bool
    lone_results: bool  # it writes one that follows no message with `tool_calls`
    thought_field: str  # where it reads a message's reasoning; "content" is for a part of the type "thinking"
    thought_beside_content: bool  # a message with calls may have both
    efforts: tuple[str, ...]  # the values that it takes for `reasoning_effort`


def traits_of(render: Render, source: str) -> Traits:
    def writes(*messages: Message, words: str = "", **variables: Any) -> bool:
        """Whether the chat has the words in order. By default, they are the messages' contents."""
        text = render(list(messages), **variables)
        places = [text.rfind(word) for word in words.split() or [each["content"] for each in messages]]
        return min(places) >= 0 and places == sorted(places) and bool(text)

    def with_calls(message: Message, words: str, results: int = 1) -> bool:
        return writes(user, message, *[_result(at) for at in range(results)], words=words, tools=tools)

    def shows(parameter: dict[str, Any], words: str) -> bool:
        schema = {"type": "object", "properties": {"qkey": parameter}, "$defs": {"D": {"enum": ["qinner"]}}}
        return writes(user, words=words, tools=[_tool(schema)])

    def takes(parameter: dict[str, Any], words: str) -> bool:
        """If it shows no tools at all, we list them as they are."""
        return shows(parameter, words) or not shows({"type": "string"}, "qkey")

    tools = [_tool({"type": "object", "properties": {"qkey": {"type": "string", "description": "A key."}}})]
    user, answer, again = _say("user", "quser"), _say("assistant", "qanswer"), _say("user", "qagain")
    roles = ["system", *(["developer"] if has_literal(source, "developer") else [])]
    first_roles = frozenset(role for role in roles if writes(_say(role, "qfirst"), user, words="qfirst"))
    parsed, text = {"qkey": "qvalue"}, '{"qkey": "qvalue"}'
    parsed_arguments = with_calls(_calling(parsed), "qvalue")
    arguments = parsed if parsed_arguments else text
    calling = _calling(arguments)
    thoughts: dict[str, Message] = {
        name: {name: "qthought"} for name in ("reasoning_content", "thinking", "reasoning")
    }
    thoughts["content"] = {"content": [{"type": "thinking", "thinking": "qthought"}]}
    thought_field = next(
        (
            name
            for name, field in thoughts.items()
            if name in source and with_calls(calling | field, "qthought")
        ),
        "reasoning_content",
    )
    if thought_field == "content" and not has_literal(source, "thinking"):  # it prints whatever it gets
        thought_field = "reasoning_content"
    efforts = [each for each in EFFORTS if writes(user, reasoning_effort=each)]
    if len(efforts) == len(EFFORTS):  # it checks nothing, so it gets the usual ones and those that it names
        efforts = [each for each in EFFORTS if each in ("low", "medium", "high") or has_literal(source, each)]
    return Traits(
        first_roles=first_roles,
        later_roles=frozenset(
            role for role in first_roles if writes(user, answer, _say(role, "qlater"), again)
        ),
        system_without_user=writes(_say("system", "qfirst"), user, answer, words="qfirst"),
        repeats_roles=writes(user, again),
        needs_user=not writes(_say("system", "qfirst")),
        empty_answers=writes(user, _say("assistant", ""), again, words="quser qagain"),
        tools=writes(user, words="qtool", tools=tools),
        bare_tools=writes(user, words="qtool", tools=[{"type": "function", "function": {"name": "qtool"}}]),
        definitions=takes({"$ref": "#/$defs/D"}, "qinner"),
        any_defaults=takes({"type": "integer", "enum": [1], "default": 1}, "qkey"),
        optionals=takes({"anyOf": [{"type": "string", "enum": ["qinner"]}, {"type": "null"}]}, "qinner"),
        type_lists=takes({"type": ["string", "null"]}, "qkey"),
        calls=with_calls(calling, "qvalue"),
        parsed_arguments=parsed_arguments,
        text_arguments=with_calls(_calling(text), "qvalue"),
        parallel_calls=with_calls(_calling(arguments, "qother"), "qvalue qother", results=2),
        content_beside_calls=with_calls(calling | {"content": "qanswer"}, "qanswer qvalue"),
        lone_results=writes(user, answer, _result(0), tools=tools),
        results=with_calls(calling, "qresult0")
        and (has_literal(source, "tool") or not with_calls(calling, "qvalue")),
        thought_field=thought_field,
        thought_beside_content=with_calls(
            calling | {"content": "qanswer"} | thoughts[thought_field], "qvalue"
        ),
        efforts=tuple(efforts),
    )


def has_literal(source: str, word: str) -> bool:
    """Whether a template has the word as a string, as it does where it compares with it."""
    return f'"{word}"' in source or f"'{word}'" in source


def _tool(schema: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": {"name": "qtool", "description": "A tool.", "parameters": schema}}


def _say(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _calling(arguments: Any, *more_names: str) -> Message:
    others = {"qkey": "x"} if isinstance(arguments, dict) else "{}"
    functions = [
        {"name": "qtool", "arguments": arguments},
        *({"name": each, "arguments": others} for each in more_names),
    ]
    calls = [{"id": f"{at:09}", "type": "function", "function": each} for at, each in enumerate(functions)]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _result(index: int) -> Message:
    return {"role": "tool", "content": f"qresult{index}", "tool_call_id": f"{index:09}"}
