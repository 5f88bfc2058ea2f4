"""Chat templates: finding the right one, and rendering a chat with it."""

import inspect
import json
import os
import re
from pathlib import Path
from typing import Any

import jinja2

from kvbaton.errors import StartupError, brief

from ..protocol.request import Chat, Request
from .escaping import Escaper, unescape
from .special_tokens import SpecialTokens

_ROLES = ("system", "developer", "user", "assistant", "tool")
_WORD = re.compile(r"[\w-]+")


class ChatTemplate:
    """The model's Jinja chat template, or the one from --chat-template."""

    def __init__(self, tokenizer: Any, override: str | None, *, parts: bool = False) -> None:
        """With `parts`, the template takes each message's content as a list. Without a tokenizer there is none."""
        self._tokenizer = tokenizer
        self._parts = parts
        own = tokenizer and tokenizer.chat_template
        self.source: str | None = own.get("default") if isinstance(own, dict) else own
        if tokenizer is None:
            return
        # As template variables, these would be taken for arguments; one of them would replace the template.
        arguments = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {*arguments, "self", "messages", "conversations"}
        if override is not None:
            self.source = _read(override)
            self._check_syntax()
        source = self.source or ""
        self._escaper = Escaper(SpecialTokens(tokenizer.backend_tokenizer, source), source)

    def render(self, chat: Chat, request: Request) -> str:
        """The chat as `Vocabulary.encode_chats` takes it: special tokens that the request spells are escaped."""
        options = request.options
        if not self.source:
            raise request.invalid(
                "prompt", "need a chat template, and this model has none; the server takes --chat-template"
            )
        if options.add_generation_prompt and options.continue_final_message:
            raise request.invalid("continue_final_message", "cannot go with add_generation_prompt")
        if taken := sorted(self._reserved & options.chat_template_kwargs.keys()):
            raise request.invalid("chat_template_kwargs", f"cannot set {taken[0]!r}")
        messages = [
            self._shape(message) | {"role": self._role(message["role"], f"messages[{index}].role", request)}
            for index, message in enumerate(chat.without_image_data())
        ]
        escaper = self._escaper
        try:
            return self._tokenizer.apply_chat_template(
                [escaper.message(message) for message in messages],
                chat_template=self.source,
                tools=escaper.value(options.tools) or None,
                tokenize=False,
                add_generation_prompt=options.add_generation_prompt is not False
                and not options.continue_final_message,
                continue_final_message=options.continue_final_message,
                **{name: escaper.value(value) for name, value in options.chat_template_kwargs.items()},
            )
        except Exception as error:  # a template is a program, and raises what it likes
            reason = unescape(str(error)).partition("\n")[0][:200]
            raise request.invalid("prompt", f"were refused by the chat template: {reason!r}") from None

    def _shape(self, message: dict[str, Any]) -> dict[str, Any]:
        if self._parts and isinstance(message["content"], str):
            message = message | {"content": [{"type": "text", "text": message["content"]}]}
        if "tool_calls" in message:
            message = message | {
                "tool_calls": [_with_parsed_arguments(call) for call in message["tool_calls"]]
            }
        return message

    def _role(self, role: str, name: str, request: Request) -> str:
        if _WORD.fullmatch(role) and any(quote + role + quote in (self.source or "") for quote in "'\""):
            return role
        if role not in _ROLES:  # many templates would drop the message without a word
            raise request.invalid(name, f"must be one of {', '.join(_ROLES)}, not {brief(role)}")
        return "system" if role == "developer" else role

    def _check_syntax(self) -> None:
        try:
            self._tokenizer.apply_chat_template(
                [{"role": "user", "content": "Hello"}], chat_template=self.source, tokenize=False
            )
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(f"--chat-template, line {error.lineno}: {error.message}") from None
        except Exception:  # it compiles, and may just want another kind of chat
            pass


def _with_parsed_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """Templates write arguments as JSON themselves. Those that a model cut short stay text."""
    try:
        return call | {
            "function": call["function"] | {"arguments": json.loads(call["function"]["arguments"] or "{}")}
        }
    except (ValueError, TypeError, RecursionError):
        return call


def _read(argument: str) -> str:
    """The template in a Jinja file, in a JSON file with `chat_template`, or in the argument itself."""
    path = os.path.expanduser(argument)
    if not os.path.exists(path):
        if not _is_jinja(argument):
            raise StartupError(f"--chat-template {brief(argument)} is neither a file nor a Jinja template")
        return argument
    try:
        data = Path(path).read_bytes()
        text = data.decode(json.detect_encoding(data))  # editors on Windows add a BOM, or save UTF-16
    except OSError as error:
        raise StartupError(f"cannot read --chat-template {path}: {error.strerror}") from None
    except UnicodeError:
        raise StartupError(f"--chat-template {path} must be saved as UTF-8") from None
    if path.lower().endswith(".json"):
        try:
            text = json.loads(text)["chat_template"]
        except (ValueError, LookupError, TypeError):
            text = ""
    if not isinstance(text, str) or not _is_jinja(text):
        raise StartupError(f"--chat-template {path} must hold a Jinja template, or JSON with `chat_template`")
    return text


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text
