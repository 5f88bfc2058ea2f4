"""Markup as formats describe it: the text that a model writes, with fields such as `$name` in it.

A grammar asks for the whitespace that the description has. A parser takes any, or none.
"""

import regex

from .cursor import END

SPACE = r"[ \t\r\n]{0,256}"  # bounded, since a pattern is tried again with each chunk
AT_END = f"(?={SPACE}{END})"
NAME_CHARACTERS = "A-Za-z0-9_.:-"
NEVER = "(?!)"
FIELD = regex.compile(r"\$([a-z]+)")
TAG = regex.compile(r"<[^<>]+>|\[[A-Z_/]+\]")
_FIELDS = {
    "name": f"(?P<name>[{NAME_CHARACTERS}]{{1,128}})(?=[^{NAME_CHARACTERS}])",
    "key": r"(?P<key>[^<>\n]{1,256}?)",
    "type": r"(?P<type>\w{1,16})",
    "id": r"\w{1,64}",
    "space": SPACE,
}


def pattern_of(markup: str) -> str:
    """A regex for the markup, without the whitespace at its ends."""
    parts = FIELD.split(markup.strip())
    parts[::2] = [SPACE.join(map(regex.escape, regex.split(r"\s+|(?<=>)(?=<)", text))) for text in parts[::2]]
    parts[1::2] = [_FIELDS[name] for name in parts[1::2]]
    return "".join(parts)


def either(*patterns: str) -> str:
    return f"(?:{'|'.join(filter(None, patterns)) or NEVER})"


def fill(markup: str, **fields: str) -> str:
    return FIELD.sub(lambda match: fields.get(match[1], match[0]), markup)
