"""The ways in which a body may constrain the output, each turned into the option that it stands for."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from kvbaton.errors import brief

from ...protocol.request import Options, invalid
from ..http.json_body import Instead, Neutral, convert

_ANY_OBJECT = {"type": "object"}
_SCHEMA = "response_format.json_schema.schema"
# A schema in one of these places would be ignored, and the output would not follow it.
_MISPLACED: Neutral = dict.fromkeys(
    ("schema", "json_schema.type", "json_schema.properties", "json_schema.anyOf", "json_schema.$ref"),
    Instead(_SCHEMA),
)
UNSUPPORTED_CONSTRAINTS: Neutral = {
    "guided_whitespace_pattern": [],
    "structured_outputs.whitespace_pattern": [],
    "structured_outputs.disable_any_whitespace": [False],
    "structured_outputs.disable_additional_properties": [False],
}
_REGEX_SYNTAX = re.compile(r"[\\.+*?()|\[\]{}^$]")


class StructuredOutputs(msgspec.Struct):
    """vLLM's way to constrain the output. Set one field."""

    json: dict[str, Any] | str | None = None
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    structural_tag: dict[str, Any] | str | None = None


class ConstraintFields(Options, kw_only=True):
    """The options, and other APIs' names for those that give a grammar."""

    response_format: dict[str, Any] = msgspec.field(default_factory=dict)
    structured_outputs: StructuredOutputs = msgspec.field(default_factory=StructuredOutputs)
    # As vLLM had them before.
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None


class _NamedSchema(msgspec.Struct):
    schema: dict[str, Any] | None = None
    strict: bool = False
    name: str = ""
    description: str = ""


class _ResponseFormat(msgspec.Struct):
    type: str
    json_schema: _NamedSchema | None = None


def apply_constraint(body: ConstraintFields, field_names: dict[str, str]) -> None:
    """Set the option, and note the field that the caller wrote for it."""
    for field, option, value in (*_response_format(body), *_vllm_fields(body)):
        if body.constraint:
            other = field_names.get(body.constraint, body.constraint)
            raise invalid(field.partition(".")[0], f"cannot go with {other}")
        setattr(body, option, value)
        field_names[option] = field


def _response_format(body: ConstraintFields) -> Iterator[tuple[str, str, Any]]:
    fields = body.response_format
    if fields.get("type") == "structural_tag":
        yield "response_format", "structural_tag", {name: fields[name] for name in fields if name != "type"}
        return
    form = convert(fields or {"type": "text"}, _ResponseFormat, _MISPLACED, "response_format.")
    if form.type == "json_schema":
        if (named := form.json_schema) is None:
            raise invalid("response_format.json_schema", "is required")
        body.strict_schema |= named.strict
        yield _SCHEMA, "json_schema", _ANY_OBJECT if named.schema is None else named.schema
    elif form.type not in ("text", "json_object"):
        problem = f"must be text, json_object, json_schema or structural_tag, not {brief(form.type)}"
        raise invalid("response_format.type", problem)
    elif form.json_schema:
        raise invalid("response_format.type", "must be json_schema, since there is a schema")
    elif form.type == "json_object":
        yield "response_format", "json_schema", _ANY_OBJECT


def _vllm_fields(body: ConstraintFields) -> Iterator[tuple[str, str, Any]]:
    given = body.structured_outputs
    for field, option, value in (
        ("structured_outputs.json", "json_schema", given.json),
        ("structured_outputs.json_object", "json_schema", _ANY_OBJECT if given.json_object else None),
        ("structured_outputs.regex", "regex", given.regex),
        ("structured_outputs.choice", "regex", given.choice),
        ("structured_outputs.grammar", "ebnf", given.grammar),
        ("structured_outputs.structural_tag", "structural_tag", given.structural_tag),
        ("guided_json", "json_schema", body.guided_json),
        ("guided_regex", "regex", body.guided_regex),
        ("guided_choice", "regex", body.guided_choice),
        ("guided_grammar", "ebnf", body.guided_grammar),
    ):
        if value is not None:
            yield field, option, _one_of(value, field) if isinstance(value, list) else value


def _one_of(choices: list[str], field: str) -> str:
    if not choices:
        raise invalid(field, "must not be empty")
    return "|".join(_REGEX_SYNTAX.sub(r"\\\g<0>", choice) for choice in choices)
