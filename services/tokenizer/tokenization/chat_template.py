"""Renders a chat with the model's template."""

import inspect
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import jinja2
import msgspec

from kvbaton.errors import StartupError, brief

from ..protocol.request import Chat, Request
from ..protocol.tools import as_function
from .escaping import Escaper, unescape
from .history import CallFormat, as_parts, fit
from .special_tokens import SpecialTokens
from .template_traits import EFFORTS, Message, has_literal, traits_of
from .tool_schemas import fit_tool

_ROLES = ("system", "developer", "user", "assistant", "tool")
_WORD = re.compile(r"[\w-]+")


class ChatTemplate:
    """The model's Jinja chat templates, as `find_templates` gives them."""

    def __init__(
        self,
        tokenizer: Any,
        sources: Mapping[str, str],
        *,
        parts: bool = False,
        calls: CallFormat | None = None,
        reasoning_tags: Sequence[str] = (),
    ) -> None:
        """With `parts`, a template takes each message's content as a list."""
        self.source = "\n".join(sources.values())
        self._named = {
            name: _Template(tokenizer, source, parts, calls, reasoning_tags)
            for name, source in sources.items()
        }

    def render(self, chat: Chat, request: Request) -> str:
        """The chat as `Vocabulary.encode_chats` takes it: special tokens that the request spells are escaped."""
        names = ("tool_use", "default") if request.options.tools else ("default", "tool_use")
        for name in names:
            if name in self._named:
                return self._named[name].render(chat, request)
        raise request.invalid(
            "prompt", "need a chat template, and this model has none; the server takes --chat-template"
        )


class _Template:
    def __init__(
        self,
        tokenizer: Any,
        source: str,
        parts: bool,
        calls: CallFormat | None,
        reasoning_tags: Sequence[str],
    ) -> None:
        self._tokenizer, self._source, self._parts, self._calls = tokenizer, source, parts, calls
        # As template variables, these would be taken for arguments; one of them would replace the template.
        arguments = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {*arguments, "self", "messages", "conversations", "raise_exception"}
        self._escaper = Escaper(SpecialTokens(tokenizer.backend_tokenizer, source), source, reasoning_tags)
        self._traits = traits_of(self._try, source)

    def render(self, chat: Chat, request: Request) -> str:
        options, escaper = request.options, self._escaper
        if options.add_generation_prompt and options.continue_final_message:
            raise request.invalid("continue_final_message", "cannot go with add_generation_prompt")
        if taken := sorted(self._reserved & options.chat_template_kwargs.keys()):
            raise request.invalid("chat_template_kwargs", f"cannot set {taken[0]!r}")
        messages = [
            _with_parsed_arguments(message) | {"role": self._role(message["role"], index, request)}
            for index, message in enumerate(chat.without_media_data())
        ]
        tools = escaper.value([fit_tool(as_function(tool), self._traits) for tool in options.tools])
        variables = self._effort_variables(request) | options.chat_template_kwargs
        try:
            return self._apply(
                fit([escaper.message(message) for message in messages], tools, self._traits, self._calls),
                tools=tools or None,
                add_generation_prompt=options.add_generation_prompt is not False
                and not options.continue_final_message,
                continue_final_message=options.continue_final_message,
                raise_exception=_raise_unless_about_turns,
                **{name: escaper.value(value) for name, value in variables.items()},
            )
        except Exception as error:  # a template is a program, and raises what it likes
            reason = unescape(str(error)).partition("\n")[0][:200]
            raise request.invalid("prompt", f"were refused by the chat template: {reason!r}") from None

    def _apply(self, messages: list[Message], **variables: Any) -> str:
        if self._parts:
            messages = [message | {"content": as_parts(message["content"])} for message in messages]
        return self._tokenizer.apply_chat_template(
            messages, chat_template=self._source, tokenize=False, **variables
        )

    def _try(self, messages: list[Message], **variables: Any) -> str:
        try:
            return self._apply(messages, add_generation_prompt=True, **variables)
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(f"the chat template, line {error.lineno}: {error.message}") from None
        except Exception:
            return ""

    def _role(self, role: str, index: int, request: Request) -> str:
        if role in _ROLES or (_WORD.fullmatch(role) and has_literal(self._source, role)):
            return role
        if role == "function":  # OpenAI's earlier name
            return "tool"
        # Many templates would drop the message without a word.
        raise request.invalid(
            f"messages[{index}].role", f"must be one of {', '.join(_ROLES)}, not {brief(role)}"
        )

    def _effort_variables(self, request: Request) -> dict[str, Any]:
        """Each family has its own switch for thinking. A template gets the nearest effort that it knows."""
        if (effort := request.options.reasoning_effort) is None:
            return {}
        if effort not in EFFORTS:
            raise request.invalid(
                "reasoning_effort", f"must be one of {', '.join(EFFORTS)}, not {brief(effort)}"
            )
        thinks, rank = effort != "none", EFFORTS.index(effort)
        variables: dict[str, Any] = {"enable_thinking": thinks, "thinking": thinks}
        if known := [each for each in reversed(self._traits.efforts) if each != "none" or not thinks]:
            variables["reasoning_effort"] = min(known, key=lambda each: abs(EFFORTS.index(each) - rank))
        return variables


def _with_parsed_arguments(message: Message) -> Message:
    """Templates write arguments as JSON themselves. Those that a model cut short stay text."""

    def parsed(call: dict[str, Any]) -> dict[str, Any]:
        with suppress(ValueError, TypeError, RecursionError):
            arguments = msgspec.json.decode(call["function"]["arguments"] or "{}")
            return call | {"function": call["function"] | {"arguments": arguments}}
        return call

    return (
        message | {"tool_calls": list(map(parsed, message["tool_calls"]))}
        if "tool_calls" in message
        else message
    )


def _raise_unless_about_turns(reason: str) -> str:
    """Some templates demand that roles alternate, yet write a user's message after a tool's result correctly."""
    if "alternate" not in reason:
        raise jinja2.TemplateError(reason)
    return ""
