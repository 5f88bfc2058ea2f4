"""Reads a JSON body into a typed struct, and refuses by name what the struct lacks."""

import difflib
import json
import re
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import grpc
import msgspec

from kvbaton.errors import RequestError, brief

from ...admission.shape import Shape
from ...protocol import limits
from ...protocol.request import invalid

S = TypeVar("S", bound=msgspec.Struct)
# For each unsupported field, the values that have no effect and are therefore accepted.
Neutral = Mapping[str, Collection[Any]]
_TOO_DEEP = f"is nested too deeply; the limit is {limits.JSON_DEPTH} levels"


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
    if (
        body.count(b"[") + body.count(b"{") <= limits.JSON_DEPTH
    ):  # too few to be too deep; skips walking token ids
        return fields
    for name, value in fields.items():
        level = [value]
        for _ in range(limits.JSON_DEPTH):
            if not (nested := [item for item in level if type(item) in (dict, list)]):
                break
            level = [item for each in nested for item in (each.values() if type(each) is dict else each)]
        else:
            raise invalid(_printable(name), _TOO_DEEP)
    return fields


def convert(fields: Mapping[str, Any], kind: type[S], neutral: Neutral, path: str = "") -> S:
    """A null counts as left out."""
    known = {}
    for name, value in fields.items():
        if value is None:
            continue
        if name in kind.__struct_fields__:
            # Some languages write every number with a point.
            known[name] = (
                int(value) if type(value) is float and abs(value) < 2**53 and not value % 1 else value
            )
        elif name not in neutral:
            name = _printable(name)
            near = difflib.get_close_matches(name, kind.__struct_fields__, n=1, cutoff=0.8)
            raise invalid(
                path + name, "is not a known field" + (f"; did you mean {near[0]}?" if near else "")
            )
        elif not any(type(value) is type(each) and value == each for each in neutral[name]):
            raise invalid(path + name, f"is not supported; leave it out (it is {brief(value)})")
    try:
        return msgspec.convert(known, kind)
    except msgspec.ValidationError as error:
        problem, _, where = str(error).partition(" - at `$.")
        if missing := re.fullmatch("Object missing required field `(.*)`", problem):
            raise invalid(path + where.replace("`", ".") + missing[1], "is required") from None
        raise invalid(path + where.rstrip("`"), f"is wrong: {problem[0].lower()}{problem[1:]}") from None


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
            raise invalid(_printable(name), "has a lone surrogate, which is half of a character") from None
    return fields


def _printable(name: str) -> str:
    return brief(name)[1:-1]


def _bad_body(problem: str) -> RequestError:
    return RequestError(grpc.StatusCode.INVALID_ARGUMENT, f"the body {problem}")
