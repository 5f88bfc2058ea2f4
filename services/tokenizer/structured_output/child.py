"""What runs in the subprocess that test-compiles grammars.

llguidance cannot be interrupted, and a long chain of rules or `$ref`s overflows its stack. Here that costs
one small process and no other request.
"""

import json
import os
import re
import resource
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

import llguidance
import msgspec
from llguidance.gbnf_to_lark import any_to_lark

from .keywords import simplify
from .notations import writer_for
from .terms import TERM, SchemaTerm

MEMORY_BYTES = 2**30
# Half of the smallest stack that a worker's threads have, so what compiles here cannot overflow a stack there.
STACK_BYTES = 2**20
# A matcher would ignore these, or need to take tokens back.
_RULE_OPTION = re.compile(r"(?m)^[ \t]*[?!]?[\w-]+[ \t]*\[[^\]\n]*\b(temperature|max_tokens|stop)[ \t]*=")
# Lark's strings, comments and regexes may hold anything.
_SCHEMA_OR_SKIPPED = re.compile(r'(?P<schema>%json\s*(?=\{))|"(?:\\.|[^"\\])*"|(?:#|//).*|/(?:\\.|[^/\\])+/')
_tokenizer: llguidance.LLTokenizer  # set by `load_tokenizer`


def compile_grammar(tokenizer: llguidance.LLTokenizer, syntax: str, text: str, answer: str = "") -> str:
    """Return the grammar in Lark, as `LLMatcher` takes it, or raise ValueError.

    `answer` is a term that is already written out. It becomes the rule of that name.
    """
    if syntax == "regex":
        grammar = f"start: /{llguidance.regex_to_lark(text, '')}/"
    elif syntax == "json_schema":
        grammar = _written_out(json.loads(text.removeprefix("%json")))
    else:
        grammar = _with_schemas_written_out(_from_ebnf(text) if syntax == "ebnf" else text)
    if answer:
        grammar += f"\nanswer: {answer}"
    _validate(tokenizer, grammar)
    return grammar


def _from_ebnf(text: str) -> str:
    try:
        text = any_to_lark(text)
    except Exception as error:  # the GBNF parser raises plain Exceptions
        raise ValueError(str(error)) from None
    if option := _RULE_OPTION.search(text):
        raise ValueError(f"the rule option {option[1]} is not supported")
    return text


def _with_schemas_written_out(text: str) -> str:
    parts, done, at = [], 0, 0
    while match := _SCHEMA_OR_SKIPPED.search(text, at):
        at = match.end()
        if match["schema"]:
            schema, at = json.JSONDecoder().raw_decode(text, at)
            # A caller's own Lark may set compiler options, which only llguidance can follow.
            if "x-guidance" not in schema:
                parts += [text[done : match.start()], "%lark {\n", _written_out(schema), "\n}"]
                done = at
    return "".join([*parts, text[done:]])


def _written_out(given: dict[str, Any]) -> str:
    """The Lark for what follows `%json`: a term of ours, or a schema in a caller's own Lark."""
    term = msgspec.convert(given[TERM], SchemaTerm) if TERM in given else SchemaTerm(given)
    try:
        return writer_for(term.notation, simplify(term.schema, term.strict)).grammar()
    except ValueError as error:
        raise ValueError(f"for {term.name!r}, {error}" if term.name else str(error)) from None


def _validate(tokenizer: llguidance.LLTokenizer, grammar: str) -> None:
    limits = llguidance.LLParserLimits(verbose_errors=False)
    matcher = llguidance.LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()  # some limits are met only here
    if problem := matcher.get_error():
        raise ValueError(problem)


def confine() -> None:
    """Limit this process's memory and stack, and keep what a crash prints out of the server's log."""
    for limit, most in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, MEMORY_BYTES)):
        with suppress(ValueError, OSError):  # the hard limit is lower already
            resource.setrlimit(limit, (most, most))
    for number in (signal.SIGALRM, signal.SIGTERM):  # a Python handler would wait for llguidance to return
        signal.signal(number, signal.SIG_DFL)
    threading.stack_size(STACK_BYTES)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def load_tokenizer(arguments: dict[str, Any]) -> None:
    global _tokenizer
    with _exit_on_crash():
        _tokenizer = llguidance.LLTokenizer(**arguments)


def check(syntax: str, text: str, seconds: float, answer: str) -> str:
    """The timer is this process's own and not the pool's, so it also fires if the API server has been killed."""
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        with _exit_on_crash(), ThreadPoolExecutor(1) as small_stack:
            return small_stack.submit(compile_grammar, _tokenizer, syntax, text, answer).result()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


@contextmanager
def _exit_on_crash() -> Iterator[None]:
    """Treat MemoryError, RecursionError and a Rust panic as crashes, so that the next grammar gets a new process."""
    try:
        yield
    except ValueError as error:
        raise ValueError(str(error)) from None  # a subclass may not survive pickling
    except BaseException:
        os._exit(1)
