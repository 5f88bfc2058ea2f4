"""Reads a JSON body into a typed struct. A field is used, refused by name, or reported as ignored."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar, cast

import grpc
import msgspec
from msgspec.inspect import ListType, StructType, Type, UnionType, type_info

from kvbaton.errors import INVALID_JSON, RequestError, brief

from ...admission.shape import Shape
from ...protocol import limits
from ...protocol.request import invalid
from .ignored import ignore

S = TypeVar("S", bound=msgspec.Struct)
_PROBLEM_CHARACTERS = 160  # msgspec quotes a wrong value whole
_TOO_DEEP = f"is nested too deeply; the limit is {limits.JSON_DEPTH} levels"


@dataclass(frozen=True, slots=True)
class Instead:
    """In `Neutral`, an unsupported field whose error points to our way of doing the same."""

    ours: str
    neutral: Collection[Any] = ()


# For each unsupported field, the values that have no effect and are therefore accepted.
# A field of a struct within the body is named without indices, as in `messages.audio`.
Neutral = Mapping[str, Collection[Any] | Instead]


def measure(body: bytes) -> tuple[bytes, int]:
    """The body as plain UTF-8, and the memory that parsing it will take. Refuses one that holds too much."""
    if (encoding := json.detect_encoding(body)) != "utf-8":  # as editors on Windows save it
        try:
            body = body.decode(encoding).encode()
        except UnicodeError as error:
            raise _bad_body(f"is not valid JSON: {error}") from None
    shape = Shape("the body")
    shape.add_json(body)
    return body, shape.parsed_bytes


def parse(body: bytes) -> dict[str, Any]:
    try:
        try:
            fields = msgspec.json.decode(body)
        except ValueError:
            fields = _parse_leniently(body)
    except RecursionError:
        raise _bad_body(_TOO_DEEP) from None
    if not isinstance(fields, dict):
        raise _bad_body("must be a JSON object")
    # So few brackets cannot nest too deeply, which saves walking a list of token ids.
    if body.count(b"[") + body.count(b"{") <= limits.JSON_DEPTH:
        return fields
    for name, value in fields.items():
        level = [value]
        for _ in range(limits.JSON_DEPTH):
            if not (nested := [item for item in level if type(item) in (dict, list)]):
                break
            level = [item for each in nested for item in (each.values() if type(each) is dict else each)]
        else:
            raise _bad_body(_TOO_DEEP, name)
    return fields


def convert(fields: Mapping[str, Any], kind: type[S], neutral: Neutral, path: str = "") -> S:
    """In `kind` and in every struct within it, a null counts as left out and an unknown field is ignored."""
    known = _known_fields(fields, _struct_type(kind), neutral, path, "")
    try:
        return msgspec.convert(known, kind)
    except msgspec.ValidationError as error:
        problem, _, where = str(error).rpartition(" - at `$.")
        problem, where = (problem, where) if problem else (where, "")
        if missing := re.fullmatch("Object missing required field `(.*)`", problem):
            raise invalid(path + where.replace("`", ".") + missing[1], "is required") from None
        problem = problem[0].lower() + problem[1:_PROBLEM_CHARACTERS]
        raise invalid(path + where.rstrip("`"), f"is wrong: {problem}") from None


def _known_fields(
    fields: Mapping[str, Any], struct: StructType, neutral: Neutral, path: str, scope: str
) -> dict[str, Any]:
    """`scope` is the struct's place as the keys of `neutral` write it."""
    known, nested = {}, _nested_types(struct.cls)
    for name, value in fields.items():
        if value is None:
            continue
        if name in nested:
            if nested[name]:
                value = _known_within(value, nested[name], neutral, path + name, f"{scope}{name}.")
            elif type(value) is float and abs(value) < 2**53 and not value % 1:
                value = int(value)  # some languages write every number with a point
            known[name] = value
        elif scope + name in neutral:
            _check_neutral(path + name, value, neutral[scope + name])
        else:
            ignore(path + name)
    return known


def _known_within(value: Any, types: Sequence[Type], neutral: Neutral, path: str, scope: str) -> Any:
    """A value that fits none of the types is left for msgspec to refuse."""
    if type(value) is list and (array := next((each for each in types if type(each) is ListType), None)):
        items = _with_structs(array.item_type)
        return [_known_within(each, items, neutral, f"{path}[{at}]", scope) for at, each in enumerate(value)]
    if type(value) is dict and (structs := [each for each in types if type(each) is StructType]):
        return _known_fields(value, _pick(structs, value, path), neutral, f"{path}.", scope)
    return value


def _pick(structs: list[StructType], fields: dict[str, Any], path: str) -> StructType:
    """The member of a tagged union that the fields name."""
    tag_field = structs[0].tag_field
    if tag_field is None or (tag := fields.get(tag_field)) is None:
        return structs[0]
    for struct in structs:
        if struct.tag == tag:
            return struct
    tags = ", ".join(repr(each.tag) for each in structs)
    raise invalid(f"{path}.{tag_field}", f"is {brief(tag)}, which is not supported; these are: {tags}")


def _check_neutral(name: str, value: Any, rule: Collection[Any] | Instead) -> None:
    values, advice = (
        (rule.neutral, f"use {rule.ours}") if isinstance(rule, Instead) else (rule, "leave it out")
    )
    if not any(type(value) is type(each) and value == each for each in values):
        raise invalid(name, f"is not supported; {advice} (it is {brief(value)})")


@cache
def _struct_type(kind: type) -> StructType:
    return cast(StructType, type_info(kind))


@cache
def _nested_types(kind: type) -> dict[str, list[Type]]:
    """For each field of a struct, those of its types that hold structs."""
    struct = _struct_type(kind)
    tag: dict[str, list[Type]] = {struct.tag_field: []} if struct.tag_field else {}
    return tag | {field.encode_name: _with_structs(field.type) for field in struct.fields}


def _with_structs(info: Type) -> list[Type]:
    if isinstance(info, UnionType):
        return [each for member in info.types for each in _with_structs(member)]
    if isinstance(info, StructType) or (isinstance(info, ListType) and _with_structs(info.item_type)):
        return [info]
    return []


def _parse_leniently(body: bytes) -> Any:
    """The slower standard parser leaves NaN to a check that names its field."""
    try:
        # Calls into Python let other threads take the GIL.
        fields = json.loads(body, parse_int=lambda text: int(text), parse_float=lambda text: float(text))
    except ValueError as error:
        raise _bad_body(f"is not valid JSON: {error}") from None
    for name, value in fields.items() if isinstance(fields, dict) else ():
        try:
            msgspec.json.encode([name, value])
        except UnicodeEncodeError:
            raise _bad_body("has a lone surrogate, which is half of a character", name) from None
    return fields


def _bad_body(problem: str, name: str | None = None) -> RequestError:
    field = None if name is None else brief(name)[1:-1]
    message = f"{field or 'the body'} {problem}"
    return RequestError(grpc.StatusCode.INVALID_ARGUMENT, message, field=field, reason=INVALID_JSON)
