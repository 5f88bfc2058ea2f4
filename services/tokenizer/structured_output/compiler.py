"""Turns a request's JSON schema, regex, EBNF or structural tag into a grammar that is known to compile."""

import asyncio
import json
import queue
import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Annotated, Any, Literal

import grpc
import msgspec

from kvbaton.errors import RequestError

from ..protocol.request import Request, brief
from ..tokenization.tokenizer import Vocabulary
from . import lark
from .checker import BadGrammar, Checker, CheckerLost, Syntax

OPTIONS = ("json_schema", "regex", "ebnf", "structural_tag")
GRAMMAR_CHARACTERS = 2**18
STRUCTURES = 128
TAG_CHARACTERS = 256
COMPILERS = 2
CACHED_GRAMMARS = 1024
CACHED_CHARACTERS = 2**23

_Source = tuple[str, str]  # an option and its text
_Mark = Annotated[str, msgspec.Meta(min_length=1, max_length=TAG_CHARACTERS)]


class _Structure(msgspec.Struct, forbid_unknown_fields=True):
    begin: _Mark
    schema: dict[str, Any]
    end: Annotated[str, msgspec.Meta(max_length=TAG_CHARACTERS)]


class _StructuralTag(msgspec.Struct, forbid_unknown_fields=True):
    structures: Annotated[list[_Structure], msgspec.Meta(min_length=1, max_length=STRUCTURES)]
    triggers: Annotated[list[_Mark], msgspec.Meta(min_length=1, max_length=STRUCTURES)]
    type: Literal["structural_tag"] = "structural_tag"


class _Cache:
    """The most recently used grammars. The event loop and the compiling threads share it."""

    def __init__(self) -> None:
        self._grammars: OrderedDict[_Source, str] = OrderedDict()
        self._characters = 0
        self._lock = threading.Lock()

    def get(self, source: _Source) -> str | None:
        with self._lock:
            if source in self._grammars:
                self._grammars.move_to_end(source)
            return self._grammars.get(source)

    def put(self, source: _Source, grammar: str) -> None:
        with self._lock:
            if source not in self._grammars:
                self._grammars[source] = grammar
                self._characters += len(source[1]) + len(grammar)
            while len(self._grammars) > CACHED_GRAMMARS or self._characters > CACHED_CHARACTERS:
                (_, text), oldest = self._grammars.popitem(last=False)
                self._characters -= len(text) + len(oldest)


class GrammarCompiler:
    def __init__(
        self, vocabulary: Vocabulary, vocab_size: int, end_token_ids: frozenset[int], timeout: float
    ) -> None:
        self._vocabulary = vocabulary
        self._vocab_size = vocab_size
        self._end_token_ids = end_token_ids
        self._timeout = timeout
        self._cache = _Cache()
        self._threads = ThreadPoolExecutor(COMPILERS, "grammar")
        self._idle: queue.SimpleQueue[Checker] = queue.SimpleQueue()

    async def compile(self, request: Request, tool_grammar: str = "") -> str:
        """The grammar that the answer must follow, or "" if it is free."""
        source = source_of(request, tool_grammar)
        if source is None:
            return ""
        try:
            loop = asyncio.get_running_loop()
            return self._cache.get(source) or await loop.run_in_executor(self._threads, self._compile, source)
        except BadGrammar as error:
            raise request.invalid(source[0], str(error)) from None
        except CheckerLost as error:
            message = f"the grammar compiler is not running: {error}"
            raise RequestError(grpc.StatusCode.UNAVAILABLE, message, retry_after=1) from None

    def _compile(self, source: _Source) -> str:
        if grammar := self._cache.get(source):  # it was compiled while this one waited
            return grammar
        syntax, text = self._translate(*source)
        checker = self._checker()
        try:
            grammar = checker.check(syntax, text, self._timeout)
        finally:
            self._idle.put(checker)
        self._cache.put(source, grammar)
        return grammar

    def _checker(self) -> Checker:
        with suppress(queue.Empty):
            while not (checker := self._idle.get_nowait()).alive:
                checker.close()
            return checker
        size = self._vocabulary.size
        return Checker(
            {
                "tokenizer": self._vocabulary.as_json(),
                "n_vocab": max(self._vocab_size, size),
                "eos_token": sorted(token for token in self._end_token_ids if token < size) or None,
            }
        )

    def _translate(self, option: str, text: str) -> tuple[Syntax, str]:
        try:
            if option == "json_schema":
                schema = lark.bounded(msgspec.json.decode(text, type=dict[str, Any]))
                return "json_schema", json.dumps(schema)
            if option == "structural_tag":
                return "lark", self._tagged(msgspec.json.decode(text, type=_StructuralTag))
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise BadGrammar(f"is not valid: {str(error)[:200]}") from None
        except ValueError as error:
            raise BadGrammar(str(error)) from None
        return "regex" if option == "regex" else "ebnf" if option == "ebnf" else "lark", text

    def _tagged(self, tag: _StructuralTag) -> str:
        structures: dict[str, list[tuple[str, str]]] = {trigger: [] for trigger in tag.triggers}
        for structure in tag.structures:
            triggers = [trigger for trigger in structures if structure.begin.startswith(trigger)]
            if len(triggers) != 1:
                problem = f"which must start with one of the triggers, and starts with {len(triggers)}"
                raise BadGrammar(f"has the begin {brief(structure.begin)}, {problem}")
            terms = f"{lark.json_rule(structure.schema)} {lark.literal(structure.end, self._vocabulary)}"
            structures[triggers[0]].append((structure.begin, terms))
        for trigger, choices in structures.items():
            if not choices:
                raise BadGrammar(f"has the trigger {brief(trigger)}, with which no structure begins")
        return lark.triggered(structures, self._vocabulary)


def source_of(request: Request, tool_grammar: str) -> _Source | None:
    options = request.options
    given = [(name, value) for name in OPTIONS if (value := getattr(options, name)) is not None]
    if tool_grammar:
        given.append(("tools", tool_grammar))
    if not given:
        return None
    names = [
        "tools that are strict or must be called" if name == "tools" else request.name(name)
        for name, _ in given
    ]
    option, value = given[0]
    if len(given) > 1:
        raise request.invalid(option, f"cannot go with {names[1]}: an answer follows one grammar")
    for name in ("ignore_eos", "min_tokens"):
        if getattr(options, name):
            raise request.invalid(
                name, f"cannot go with {names[0]}: the grammar decides where the answer ends"
            )
    text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
    if len(text) > GRAMMAR_CHARACTERS:
        raise request.invalid(option, f"has {len(text)} characters; the limit is {GRAMMAR_CHARACTERS}")
    return option, text
