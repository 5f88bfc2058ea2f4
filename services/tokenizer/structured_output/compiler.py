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
FRAME_CHARACTERS = 2**22
STRUCTURES = 128
TAG_CHARACTERS = 256
COMPILERS = 2
CACHED_GRAMMARS = 1024
CACHED_CHARACTERS = 2**25

_Tag = Annotated[str, msgspec.Meta(min_length=1, max_length=TAG_CHARACTERS)]


class GrammarSource(NamedTuple):
    """The option that constrains a request's output, and its value as text."""

    option: str
    text: str
    strict: bool = False
    frame: str = ""  # a Lark grammar around it, in which it is the rule `answer`


class _BadFrame(BadGrammar):
    """The constraint compiles by itself, but not within its frame."""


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
            in_tools = isinstance(error, _BadFrame) and request.options.tools
            raise request.invalid("tools" if in_tools else source.option, str(error)) from None
        except CheckerLost as error:
            message = f"the grammar compiler is not running: {error}"
            raise RequestError(grpc.StatusCode.UNAVAILABLE, message, retry_after=1) from None

    def _cached(self, source: GrammarSource) -> str:
        with self._cache_lock:
            return self._cache.get(source, ("", 0))[0]

    def _compile(self, source: GrammarSource) -> str:
        if grammar := self._cached(source):  # it was compiled while this call waited for a thread
            return grammar
        if source.frame:
            answer = self._term(source)
            try:
                grammar = self._check("lark", source.frame, answer)
            except BadGrammar as error:
                raise _BadFrame(str(error)) from None
        else:
            grammar = self._check(*self._translate(source))
        with self._cache_lock, suppress(ValueError):  # it is larger than the whole cache
            self._cache[source] = grammar, len(source.text) + len(source.frame) + len(grammar)
        return grammar

    def _term(self, source: GrammarSource) -> str:
        """The constraint as a Lark term. It is compiled alone first, so it cannot reach into what surrounds it."""
        return "%lark {\n" + self._compile(source._replace(frame="")) + "\n}"

    def _check(self, syntax: Syntax, text: str, answer: str = "") -> str:
        checker = self._idle.get()
        try:
            return checker.check(syntax, text, self._timeout, answer)
        finally:
            self._idle.put(checker)

    def _translate(self, source: GrammarSource) -> tuple[Syntax, str]:
        option, text, strict, _ = source
        try:
            if option == "json_schema":
                return "json_schema", lark.json_rule(msgspec.json.decode(text, type=dict[str, Any]), strict)
            if option == "structural_tag":
                return "lark", self._tagged(msgspec.json.decode(text, type=_StructuralTag), strict)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise BadGrammar(f"is not valid: {str(error)[:200]}") from None
        return "regex" if option == "regex" else "ebnf" if option == "ebnf" else "lark", text

    def _tagged(self, tag: _StructuralTag, strict: bool) -> str:
        structures: dict[str, list[tuple[str, str]]] = {trigger: [] for trigger in tag.triggers}
        for structure in tag.structures:
            triggers = [trigger for trigger in structures if structure.begin.startswith(trigger)]
            if len(triggers) != 1:
                problem = f"which must start with one of the triggers, and starts with {len(triggers)}"
                raise BadGrammar(f"has the begin {brief(structure.begin)}, {problem}")
            content = lark.json_rule(structure.schema, strict, structure.begin)
            terms = f"{content} {lark.literal(structure.end, self._vocabulary)}"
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


def source_of(request: Request, frame: str) -> GrammarSource | None:
    """None if the output is unconstrained.

    `frame` is a Lark grammar, or "". Its undefined rule `answer` stands for the request's constraint.
    """
    options = request.options
    given = [name for name in OPTIONS if getattr(options, name) is not None]
    if not given and not frame:
        return None
    if len(given) > 1:
        raise request.invalid(
            given[0], f"cannot go with {request.name(given[1])}: an answer follows one grammar"
        )
    for name in ("ignore_eos", "min_tokens"):
        if getattr(options, name):
            cause = request.name(given[0]) if given else "tools that are strict or must be called"
            raise request.invalid(name, f"cannot go with {cause}: the grammar decides where the answer ends")
    if len(frame) > FRAME_CHARACTERS:
        raise request.invalid(
            "tools", f"need a grammar of {len(frame)} characters; the limit is {FRAME_CHARACTERS}"
        )
    if not given:
        return GrammarSource("tools", frame)
    value = getattr(options, option := given[0])
    text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
    if len(text) > GRAMMAR_CHARACTERS:
        raise request.invalid(option, f"has {len(text)} characters; the limit is {GRAMMAR_CHARACTERS}")
    return GrammarSource(option, text, options.strict_schema, frame)
