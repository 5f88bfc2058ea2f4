"""Keeps a request's text from becoming special tokens in a rendered chat.

Before the template runs, a marker is inserted into the text of each special token (its "spelling") in the request.
So any intact spelling in the result is the template's own. The marker is made of digits, which `tojson`, `trim` and
`upper` leave alone.
"""

import re
import secrets
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import jinja2

from .special_tokens import SpecialTokens, any_of

MARK = str(10**19 + secrets.randbelow(9 * 10**19))
# Templates look these up or compare with them.
_STRUCTURE = frozenset({"type", "text", "image", "function", "id", "name", "description", "arguments"})


def unescape(text: str) -> str:
    return text.replace(MARK, "")


class Escaper:
    """Escapes the special tokens in a request's messages, tools and template variables."""

    def __init__(self, special: SpecialTokens, template_source: str, reasoning_tags: Iterable[str]) -> None:
        self._spelling = special.pattern
        self._longest = max(map(len, special.ids), default=1)
        self._starts = {spelling[:end] for spelling in special.ids for end in range(1, len(spelling))}
        self._opener = re.compile(any_of(spelling[0] for spelling in special.ids))
        written, split_at, replaced = _literals(template_source)
        # A template that writes `'<' ~ key ~ '>'` begins a spelling, and the request could go on with it.
        self._begun = {start for text in written for start in self._starts_that_end(text.rstrip())}
        self._reasoning_tag = re.compile(any_of(split_at.union(reasoning_tags) & special.ids.keys()))
        cuts = any_of((split_at | replaced) - special.ids.keys())
        self._cut = re.compile(cuts) if (split_at | replaced) - special.ids.keys() else None
        self._cut_or_opener = re.compile(f"({cuts})|{self._opener.pattern}")

    def message(self, message: dict[str, Any]) -> dict[str, Any]:
        """An assistant's content keeps the tags of its reasoning, by which templates find that and drop it."""
        may_think = message["role"] == "assistant" and "reasoning_content" not in message
        text = self._assistant_text if may_think else self._text
        content = message["content"]
        if isinstance(content, str):
            content = text(content)
        else:
            content = [part | {"text": text(part["text"])} if "text" in part else part for part in content]
        return {
            key: content if key == "content" else value if key == "role" else self.value(value)
            for key, value in message.items()
        }

    def value(self, value: Any) -> Any:
        """Any JSON value, with its keys."""
        if isinstance(value, str):
            return value if value in _STRUCTURE else self._text(value)
        if isinstance(value, dict):
            return {self.value(key): self.value(item) for key, item in value.items()}
        return [self.value(item) for item in value] if isinstance(value, list) else value

    def _assistant_text(self, text: str) -> str:
        """A tag after a space or a quotation mark is only mentioned, unless it closes a thought at the start."""
        tags, parts, done = list(self._reasoning_tag.finditer(text)), [], 0
        leading = 2 if tags and not text[: tags[0].start()].strip() else 0
        for at, tag in enumerate(tags):
            if at < leading or text[tag.start() - 1] not in " `'\"(":
                parts += [self._text(text[done : tag.start()]), tag[0]]
                done = tag.end()
        return "".join([*parts, self._text(text[done:])])

    def _text(self, text: str) -> str:
        if self._begun:
            body = text.lstrip()
            head = body[: self._longest].rstrip()
            if head and any(
                start + head in self._starts or self._spelling.match(start + head) for start in self._begun
            ):
                text = text[: len(text) - len(body)] + MARK + body
        if not self._opener.search(text):
            return text
        found = 1
        while found:  # spellings may overlap
            text, found = self._spelling.subn(lambda match: match[0][0] + MARK + match[0][1:], text)
        if self._cut and self._cut.search(text):  # the template may join what lies on both sides of it
            text = self._cut_or_opener.sub(lambda match: match[1] or match[0] + MARK, text)
        body = text.rstrip()
        return body + MARK + text[len(body) :] if self._starts_that_end(body) else text

    def _starts_that_end(self, text: str) -> list[str]:
        end = text[-self._longest :]
        return [start for at in self._opener.finditer(end) if (start := end[at.start() :]) in self._starts]


def _literals(source: str) -> tuple[set[str], set[str], set[str]]:
    """A template's fixed texts: all of them, those at which it splits a string, and those that it replaces."""
    tokens = []
    with suppress(jinja2.TemplateSyntaxError):  # rendering reports it
        tokens = list(jinja2.Environment().lexer.tokenize(source))

    def arguments(*functions: str) -> set[str]:
        calls = zip(tokens, tokens[2:], strict=False)
        return {
            first.value
            for name, first in calls
            if name.type == "name" and name.value in functions and first.type == "string" and first.value
        }

    written = {token.value for token in tokens if token.type in ("string", "data")}
    return written, arguments("split", "rsplit", "partition", "rpartition"), arguments("replace")
