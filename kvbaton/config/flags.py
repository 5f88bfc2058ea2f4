"""Turns a settings dataclass into flags, environment variables and a docs table."""

import argparse
import dataclasses
import difflib
import math
import types
import typing
from collections.abc import Collection, Mapping
from dataclasses import MISSING, dataclass
from typing import Any, Literal, TypeVar

from kvbaton.errors import StartupError

T = TypeVar("T")
ENV_PREFIX = "KVBATON_"
_BOOLEANS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(
    ("0", "false", "no", "off"), False
)


def option(
    default: Any,
    help: str,
    *,
    least: float | None = None,
    most: float | None = None,
    positional: bool = False,
) -> Any:
    """Declare a setting. Pass `MISSING` as the default of a required one."""
    metadata = {"help": help, "least": least, "most": most, "positional": positional}
    return dataclasses.field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Option:
    """One setting: its flag, variable, type and limits."""

    name: str
    kind: type
    choices: tuple[str, ...]
    default: Any
    help: str
    least: float | None
    most: float | None
    positional: bool

    @property
    def flag(self) -> str:
        return self.name.upper() if self.positional else "--" + self.name.replace("_", "-")

    @property
    def variable(self) -> str:
        return ENV_PREFIX + self.name.upper()

    def parse(self, text: str, source: str) -> Any:
        word = text.strip().lower()
        if self.choices:
            if word not in self.choices:
                raise StartupError(f"{source} must be one of {', '.join(self.choices)}, not {text!r}")
            return word
        if self.kind is bool:
            if word not in _BOOLEANS:
                raise StartupError(f"{source} must be true or false, not {text!r}")
            return _BOOLEANS[word]
        if self.kind is str:
            if not word:
                raise StartupError(f"{source} must not be empty")
            return text
        try:
            number = self.kind(word)
        except ValueError:
            number = math.nan
        if not math.isfinite(number):
            raise StartupError(
                f"{source} must be a {'whole ' if self.kind is int else ''}number, not {text!r}"
            )
        if self.least is not None and number < self.least:
            raise StartupError(f"{source} must be at least {self.least}, not {text}")
        if self.most is not None and number > self.most:
            raise StartupError(f"{source} must be at most {self.most}, not {text}")
        return number


def options_of(settings: type) -> list[Option]:
    found = []
    for field in dataclasses.fields(settings):
        kind: Any = field.type
        if typing.get_origin(kind) in (types.UnionType, typing.Union):
            kind = typing.get_args(kind)[0]
        choices = typing.get_args(kind) if typing.get_origin(kind) is Literal else ()
        found.append(Option(field.name, str if choices else kind, choices, field.default, **field.metadata))
    return found


def add_flags(parser: argparse.ArgumentParser, settings: type, only: Collection[str] = ()) -> None:
    chosen = [item for item in options_of(settings) if not only or item.name in only]
    for item in sorted(chosen, key=lambda item: item.name):
        text = item.help.replace("%", "%%")
        if item.default not in (None, MISSING):
            text += f" (default: {item.default})"
        if item.positional:
            parser.add_argument(item.name, metavar=item.flag, nargs="?", help=text)
        elif item.kind is bool:
            parser.add_argument(item.flag, action=argparse.BooleanOptionalAction, help=text)
        else:
            metavar = "|".join(item.choices) or {int: "N", float: "X"}.get(item.kind, "TEXT")
            parser.add_argument(item.flag, metavar=metavar, help=text)


def load(settings: type[T], flags: argparse.Namespace, environment: Mapping[str, str]) -> T:
    """Build settings from flags, then environment variables, then defaults."""
    values = {}
    for item in options_of(settings):
        given = getattr(flags, item.name, None)
        if given is not None:
            values[item.name] = item.parse(str(given), item.flag)
        elif environment.get(item.variable):
            values[item.name] = item.parse(environment[item.variable], item.variable)
        elif item.default is MISSING:
            raise StartupError(f"{item.flag} is required")
    return settings(**values)


def misspelt_variables(environment: Mapping[str, str], *settings: type) -> list[str]:
    """Describe each variable that is nearly the name of a setting.

    Others with our prefix are left alone: Kubernetes makes such names from Services.
    """
    known = {item.variable.removeprefix(ENV_PREFIX) for each in settings for item in options_of(each)}
    names = [name.removeprefix(ENV_PREFIX) for name in environment if name.startswith(ENV_PREFIX)]
    return [
        f"{ENV_PREFIX}{name} is no setting; did you mean {ENV_PREFIX}{near}?"
        for name in names
        if name not in known
        for near in difflib.get_close_matches(name, known, n=1, cutoff=0.85)
    ]


def to_environment(settings: Any) -> dict[str, str]:
    """The variables from which `load` rebuilds these settings. Unlike flags, `ps` does not show them."""
    values = {item.variable: getattr(settings, item.name) for item in options_of(type(settings))}
    return {variable: "" if value is None else str(value) for variable, value in values.items()}
