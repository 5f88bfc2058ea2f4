"""Turns a request's JSON schema, regex, EBNF or structural tag into a grammar that is known to compile."""

import asyncio
import json
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

import grpc
import msgspec
from cachetools import LRUCache

from kvbaton.errors import RequestError, brief

from ..protocol.request import Request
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

_Tag = Annotated[str, msgspec.Meta(min_length=1, max_length=TAG_CHARACTERS)]


class GrammarSource(NamedTuple):
    """The option that constrains a request's output, and its value as text."""

    option: str
    text: str


class _Structure(msgspec.Struct, forbid_unknown_fields=True):
    begin: _Tag
    schema: dict[str, Any]
    end: Annotated[str, msgspec.Meta(max_length=TAG_CHARACTERS)]


class _StructuralTag(msgspec.Struct, forbid_unknown_fields=True):
    structures: Annotated[list[_Structure], msgspec.Meta(min_length=1, max_length=STRUCTURES)]
    triggers: Annotated[list[_Tag], msgspec.Meta(min_length=1, max_length=STRUCTURES)]
    type: Literal["structural_tag"] = "structural_tag"


class GrammarCompiler:
    """Compiles grammars off the event loop, and caches the most recently used."""

    def __init__(
        self, vocabulary: Vocabulary, vocab_size: int, end_token_ids: frozenset[int], timeout: float
    ) -> None:
        self._vocabulary = vocabulary
        self._timeout = timeout
        # Each value is a grammar and its size in characters. The least size bounds the number of entries.
        self._cache = LRUCache[GrammarSource, tuple[str, int]](
            CACHED_CHARACTERS, getsizeof=lambda entry: max(entry[1], CACHED_CHARACTERS // CACHED_GRAMMARS)
        )
        self._cache_lock = threading.Lock()
        self._threads = ThreadPoolExecutor(COMPILERS, "grammar")
        self._idle = queue.LifoQueue[Checker]()  # so that a second process starts only under concurrent load
        for _ in range(COMPILERS):
            self._idle.put(Checker(partial(_tokenizer_arguments, vocabulary, vocab_size, end_token_ids)))

    async def compile(self, source: GrammarSource, request: Request) -> str:
        """Return the grammar as workers take it. Errors name the option as `request` spells it."""
        try:
            loop = asyncio.get_running_loop()
            return self._cached(source) or await loop.run_in_executor(self._threads, self._compile, source)
        except BadGrammar as error:
            raise request.invalid(source.option, str(error)) from None
        except CheckerLost as error:
            message = f"the grammar compiler is not running: {error}"
            raise RequestError(grpc.StatusCode.UNAVAILABLE, message, retry_after=1) from None

    def _cached(self, source: GrammarSource) -> str:
        with self._cache_lock:
            return self._cache.get(source, ("", 0))[0]

    def _compile(self, source: GrammarSource) -> str:
        if grammar := self._cached(source):  # it was compiled while this call waited for a thread
            return grammar
        syntax, text = self._translate(*source)
        checker = self._idle.get()
        try:
            grammar = checker.check(syntax, text, self._timeout)
        finally:
            self._idle.put(checker)
        with self._cache_lock, suppress(ValueError):  # it is larger than the whole cache
            self._cache[source] = grammar, len(source.text) + len(grammar)
        return grammar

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


def _tokenizer_arguments(
    vocabulary: Vocabulary, vocab_size: int, end_token_ids: frozenset[int]
) -> dict[str, Any]:
    return {
        "tokenizer": vocabulary.as_json(),
        "n_vocab": max(vocab_size, vocabulary.size),
        "eos_token": sorted(token for token in end_token_ids if token < vocabulary.size) or None,
    }


def source_of(request: Request, tool_grammar: str) -> GrammarSource | None:
    """None if the output is unconstrained."""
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
    return GrammarSource(option, text)
