"""Reads tool calls in any format, by its description."""

from ..parsing.cursor import Cursor, Step
from ..parsing.message import MessageBuilder
from .base import ToolChoice, ToolFormat
from .json_notation import read_call_object
from .value_types import required_keys


def read_calls(cursor: Cursor, message: MessageBuilder, form: ToolFormat, choice: ToolChoice) -> Step[None]:
    """Read the calls that come next, if any do. A malformed call is content, and one that is cut off is dropped."""
    patterns, calls = form.patterns, []
    if not (opening := (yield from cursor.peek(patterns.opening))):
        return
    if form.bare and opening["name"] not in (None, *choice.tools):
        return
    read = cursor.recording = []
    cursor.cut_off = False
    cursor.skip(opening)
    is_list = form.bare and bool(form.section[1])  # it could be any list, until its end
    malformed = False
    while head := (yield from cursor.take(patterns.head)):
        if malformed := not (call := (yield from _read_call(cursor, form, choice, head["name"]))):
            break
        calls.append(call)
        if not is_list:
            message.add_call(*calls.pop(), trims=bool(form.lead))
            read.clear()
            if not choice.parallel:
                return
    closed = not malformed and (yield from cursor.take(patterns.closing))
    cursor.recording = None
    if closed:
        for name, arguments in calls[: None if choice.parallel else 1]:
            message.add_call(name, arguments, trims=False)
    elif cursor.cut_off and (opening["name"] or not form.bare):
        cursor.rest()
    else:
        message.add_answer("".join(read))


def _read_call(
    cursor: Cursor, form: ToolFormat, choice: ToolChoice, name: str | None
) -> Step[tuple[str, str] | None]:
    arguments = None
    if form.is_object and name in (None, *choice.tools):
        name, arguments = yield from read_call_object(cursor)
    elif name and name in choice.tools:
        arguments = yield from form.arguments.read(cursor, choice.tools[name], form)
    if not name or name not in choice.tools or arguments is None:
        return None
    if not arguments and form.bare and required_keys(choice.tools[name].parameters):
        return None  # it is an answer that has a name
    return (name, arguments or "{}") if (yield from cursor.take(form.patterns.tail)) else None
