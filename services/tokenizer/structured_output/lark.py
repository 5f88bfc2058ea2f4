"""Writes the parts of llguidance's Lark grammars that structural tags and tool calls share."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec

from ..tokenization.tokenizer import Vocabulary
from .terms import TERM, Marker, Notation, SchemaTerm


def json_rule(
    schema: dict[str, Any], strict: bool = False, name: str = "", notation: Notation | None = None
) -> str:
    """The term for the JSON that a schema allows. The child process writes it out, and finds what is wrong with it.

    `strict` refuses a schema that cannot be enforced whole. Errors use `name` to say whose schema is at fault.
    """
    return "%json " + json.dumps({TERM: msgspec.to_builtins(SchemaTerm(schema, strict, name, notation))})


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f") if text else ""


def literal(text: str, vocabulary: Vocabulary) -> str:
    """Matches the text as the model would write it. To llguidance, no string matches a tag's token."""
    return " ".join(before_tags(text, vocabulary)).strip()


def before_tags(text: str, vocabulary: Vocabulary) -> tuple[str, str]:
    """`literal` in two parts: what a terminal can hold, and the rest from the first tag's token on."""
    first, *rest = (
        f"<[{part}]>" if isinstance(part, int) else quote(part) for part in vocabulary.split_at_tags(text)
    )
    return first, " ".join(filter(None, rest))


def marker(text: str, vocabulary: Vocabulary) -> Marker:
    return Marker(quote(text.strip()), *before_tags(text, vocabulary))


def triggered(structures: Mapping[str, list[tuple[str, str]]], vocabulary: Vocabulary) -> str:
    """Free text, in which each trigger starts one of its structures.

    A structure is its opening text, which starts with the trigger, and the terms that follow that.
    """
    rules, starts = [r"TEXT: /(?s:.*)/"], []
    for number, (trigger, choices) in enumerate(structures.items()):
        # The model may also write a tag in ordinary tokens, and the grammar must apply then too.
        rules.append(f"spelled_{number}[lazy]: TEXT {quote(trigger)}")
        for place, (opening, terms) in enumerate(choices):
            rest = f"rest_{number}_{place}"
            rules.append(f"{rest}: {terms}")
            starts.append(f"spelled_{number} {literal(opening[len(trigger) :], vocabulary)} {rest}")
            text, tags = before_tags(opening, vocabulary)
            if not text:
                starts.append(f"TEXT {tags} {rest}")
    return "\n".join(["start: structure* TEXT", *rules, "structure: " + " | ".join(starts)])
