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
from llguidance.gbnf_to_lark import any_to_lark

from .schemas import to_lark

MEMORY_BYTES = 2**30
# Half of the smallest stack that a worker's threads have, so what compiles here cannot overflow a stack there.
STACK_BYTES = 2**20
# A matcher would ignore these, or need to take tokens back.
_RULE_OPTION = re.compile(r"(?m)^[ \t]*[?!]?[\w-]+[ \t]*\[[^\]\n]*\b(temperature|max_tokens|stop)[ \t]*=")
# Lark's strings, comments and regexes may hold anything.
_SCHEMA_OR_SKIPPED = re.compile(r'(?P<schema>%json\s*(?=\{))|"(?:\\.|[^"\\])*"|(?:#|//).*|/(?:\\.|[^/\\])+/')
_WHITESPACE = r"[\x20\x0A\x0D\x09]+"
_tokenizer: llguidance.LLTokenizer  # set by `load_tokenizer`


def _convert(syntax: str, text: str) -> str:
    if syntax == "regex":
        return llguidance.LLMatcher.grammar_from_regex(text)
    if syntax == "ebnf":
        text = any_to_lark(text)
        if option := _RULE_OPTION.search(text):
            raise ValueError(f"the rule option {option[1]} is not supported")
        return llguidance.LLMatcher.grammar_from_lark(text)
    return json.dumps({"grammars": [{"json_schema": json.loads(text)}]}) if syntax == "json_schema" else text


def _with_all_spellings(syntax: str, text: str) -> str:
    """The grammar, with each schema in it written out as Lark."""
    if syntax == "json_schema":
        return _written_out(json.loads(text))
    text, parts, done, at = any_to_lark(text) if syntax == "ebnf" else text, [], 0, 0
    while match := _SCHEMA_OR_SKIPPED.search(text, at):
        at = match.end()
        if match["schema"]:
            schema, at = json.JSONDecoder().raw_decode(text, at)
            # A caller's own Lark may set compiler options, which only llguidance can follow.
            if schema.get("x-guidance", {}).keys() <= {"whitespace_pattern"}:
                parts += [text[done : match.start()], "%lark {\n", _written_out(schema), "\n}"]
                done = at
    return "".join([*parts, text[done:]])


def _written_out(schema: dict[str, Any]) -> str:
    return to_lark(schema, schema.pop("x-guidance", {}).get("whitespace_pattern", _WHITESPACE))


def compile_grammar(tokenizer: llguidance.LLTokenizer, syntax: str, text: str) -> str:
    """Return the grammar as `LLMatcher` takes it, or raise ValueError."""
    try:
        grammar = _convert(syntax, text)
    except Exception as error:  # the GBNF parser raises plain Exceptions
        raise ValueError(str(error)) from None
    # llguidance first checks the schemas as they were given, so that an error is in their terms.
    _validate(tokenizer, grammar)
    if syntax == "json_schema" or (syntax != "regex" and "%json" in text):
        grammar = llguidance.LLMatcher.grammar_from_lark(_with_all_spellings(syntax, text))
        _validate(tokenizer, grammar)
    return grammar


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


def check(syntax: str, text: str, seconds: float) -> str:
    """The timer is this process's own and not the pool's, so it also fires if the API server has been killed."""
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        with _exit_on_crash(), ThreadPoolExecutor(1) as small_stack:
            return small_stack.submit(compile_grammar, _tokenizer, syntax, text).result()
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
