"""Collects the rules and terminals of a Lark grammar while it is being written."""

import re
from collections.abc import Callable, Hashable, Iterable
from functools import cache, lru_cache
from typing import TypeVar

from llguidance import LLMatcher, LLTokenizer

State = TypeVar("State", bound=Hashable)
EMPTY = '""'
NOTHING = '("a" & "b")'  # in a terminal, it matches no text
LAZY, PARAMETRIC = "[lazy]", "::_ "
_TERMINAL = re.compile(r"\b[A-Z]+_\d+\b")
_STATES = 256


class Rules:
    def __init__(self) -> None:
        self._bodies: dict[str, str] = {}
        self._suffixes: dict[str, str] = {}
        self._names: dict[tuple[str, str], str] = {}

    def lines(self) -> list[str]:
        return [f"{name}{self._suffixes[name]}: {body}" for name, body in self._bodies.items() if body]

    def reserve(self, prefix: str) -> str:
        """A new name, for `fill`. In Lark, a rule's name is in lower case and a terminal's in upper case."""
        self._bodies[name := f"{prefix}_{len(self._bodies)}"] = ""
        return name

    def fill(self, name: str, body: str, suffix: str = "") -> None:
        """`suffix` follows the name where it is defined: LAZY or PARAMETRIC."""
        self._bodies[name], self._suffixes[name] = body, suffix

    def define(self, prefix: str, body: str, suffix: str = "") -> str:
        if (prefix, body) not in self._names:
            self._names[prefix, body] = name = self.reserve(prefix)
            self.fill(name, body, suffix)
        return self._names[prefix, body]

    def can_match(self, terminal: str) -> bool:
        """Whether any text matches an expression of terminals. One that matches none would be a dead end."""
        needed, waiting = {}, [terminal]
        while waiting:
            for name in _TERMINAL.findall(waiting.pop()):
                if name not in needed and self._bodies.get(name):
                    needed[name] = f"{name}: {self._bodies[name]}"
                    waiting.append(self._bodies[name])
        return _can_start("\n".join(["start: ALL", f'ALL: "x" ({terminal})', *needed.values()]))

    def walks(
        self,
        start: State,
        steps: Callable[[State], list[tuple[str, State]]],
        may_end: Callable[[State], bool],
    ) -> str | None:
        """The rule for all walks through an automaton: "" if there is none, and None if it is too large."""
        graph, waiting = {}, [start]
        while waiting:
            if (state := waiting.pop()) not in graph:
                graph[state] = steps(state)
                waiting += [after for _, after in graph[state]]
            if len(graph) > _STATES:
                return None
        names: dict[State, str] = {}  # of the states that lead to an end
        while found := [
            state
            for state, edges in graph.items()
            if state not in names and (may_end(state) or any(after in names for _, after in edges))
        ]:
            names |= {state: self.reserve("state") for state in found}
        for state, name in names.items():
            choices = [f"{term} {names[after]}" for term, after in graph[state] if after in names]
            self.fill(name, either([EMPTY * may_end(state), *choices]))
        return names.get(start, "")


def either(choices: Iterable[str]) -> str:
    return " | ".join(dict.fromkeys(filter(None, choices)))


def times(term: str, least: int, most: int | None) -> str:
    if most == 0:
        return EMPTY
    # llguidance counts in 31 bits, and no output is that long.
    return f"{term}{{{least},{'' if most is None or most >= 2**31 - 1 else most}}}"


@cache
def _bytes() -> LLTokenizer:
    return LLTokenizer("byte")


@lru_cache(256)
def _can_start(grammar: str) -> bool:
    matcher = LLMatcher(_bytes(), grammar, log_level=0)
    allowed = matcher.compute_logit_bias()[ord("x")]
    if (problem := matcher.get_error()) and "NoExtension" not in problem:
        raise ValueError(problem)
    return bool(allowed)
