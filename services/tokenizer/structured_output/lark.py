"""Writes the parts of llguidance's Lark grammars that structural tags and tool calls share."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from ..tokenization.tokenizer import Vocabulary
from .terms import TERM, SchemaTerm

# Only added tokens look like this: pre-tokenizers never leave a word and its closing bracket together.
_TAG = re.compile(r"(<(?=[^<>\s]{0,64}[^\W\d])[^<>\s]{1,64}>|\[/?[A-Z_]{2,64}\])")


def json_rule(schema: dict[str, Any], strict: bool = False, name: str = "") -> str:
    """The term for the JSON that a schema allows. The child process writes it out, and finds what is wrong with it.

    `strict` refuses a schema that cannot be enforced whole. Errors use `name` to say whose schema is at fault.
    """
    return "%json " + json.dumps({TERM: msgspec.structs.asdict(SchemaTerm(schema, strict, name))})


def token_of(tag: str, vocabulary: Vocabulary) -> int | None:
    """The added token for a tag such as `<tool_call>`, if there is one."""
    token = vocabulary.encode([tag], add_special_tokens=False)[0][-1:]
    return token[0] if token and vocabulary.bytes_of(token[0]).strip() == tag.encode() else None


def literal(text: str, vocabulary: Vocabulary) -> str:
    """Matches the text as the model would write it. To llguidance, no string matches an added token."""
    terms, plain = [], ""
    for place, part in enumerate(_TAG.split(text)):
        token = token_of(part, vocabulary) if place % 2 else None
        if token is None:
            plain += part
        else:
            terms += [_quote(plain), f"<[{token}]>"]
            plain = ""
    return " ".join(filter(None, [*terms, _quote(plain)]))


def triggered(
    structures: Mapping[str, list[tuple[str, str]]],
    vocabulary: Vocabulary,
    *,
    several: bool = True,
    free_tags: Iterable[str] = (),
) -> str:
    """Free text, in which each trigger starts one of its structures.

    A structure is its opening text, which starts with the trigger, and the terms that follow that.
    `free_tags` are tags that free text may hold even if they are added tokens.
    """
    rules, starts = [r"TEXT: /(?s:.*)/"], []
    for number, (trigger, choices) in enumerate(structures.items()):
        # The model may also write an added token's text in ordinary tokens, and the grammar must apply then too.
        rules.append(f"spelled_{number}[lazy]: TEXT {_quote(trigger)}")
        for place, (opening, terms) in enumerate(choices):
            rest = f"rest_{number}_{place}"
            rules.append(f"{rest}: {terms}")
            starts.append(f"spelled_{number} {literal(opening[len(trigger) :], vocabulary)} {rest}")
            tag = _TAG.match(opening)
            if tag and token_of(tag[0], vocabulary) is not None:
                starts.append(f"TEXT {literal(opening, vocabulary)} {rest}")
    rules.append("structure: " + " | ".join(starts))
    tokens = [f"TEXT <[{token}]>" for tag in free_tags if (token := token_of(tag, vocabulary)) is not None]
    repeated = " | ".join(tokens + ["structure"] * several)
    start = (f"({repeated})* " if repeated else "") + ("TEXT" if several else "(TEXT | structure)")
    return "\n".join([f"start: {start}", *rules])


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f") if text else ""


def bounded(schema: dict[str, Any]) -> dict[str, Any]:
    return schema
