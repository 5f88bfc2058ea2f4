"""The program in which a grammar is tried out. Each line in and out is JSON; the first line in is the vocabulary.

llguidance cannot be interrupted, and a long chain of rules or `$ref`s overflows its stack. Here that costs
one small process and no other request.
"""

import json
import re
import resource
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import llguidance
from llguidance.gbnf_to_lark import any_to_lark

from .schemas import to_lark

MEMORY_BYTES = 2**30
# Half of the least that a worker's threads have, so what compiles here cannot overflow a stack there.
STACK_BYTES = 2**20
# A matcher would ignore these, or need to take tokens back.
_RULE_OPTION = re.compile(r"(?m)^[ \t]*[?!]?[\w-]+[ \t]*\[[^\]\n]*\b(temperature|max_tokens|stop)[ \t]*=")
# Lark's strings, comments and regexes may hold anything.
_SCHEMA_OR_SKIPPED = re.compile(r'(?P<schema>%json\s*(?=\{))|"(?:\\.|[^"\\])*"|(?:#|//).*|/(?:\\.|[^/\\])+/')
_WHITESPACE = r"[\x20\x0A\x0D\x09]+"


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
    text, pieces, done, at = any_to_lark(text) if syntax == "ebnf" else text, [], 0, 0
    while match := _SCHEMA_OR_SKIPPED.search(text, at):
        at = match.end()
        if match["schema"]:
            schema, at = json.JSONDecoder().raw_decode(text, at)
            # A caller's own Lark may set compiler options, which only llguidance can follow.
            if schema.get("x-guidance", {}).keys() <= {"whitespace_pattern"}:
                pieces += [text[done : match.start()], "%lark {\n", _written_out(schema), "\n}"]
                done = at
    return "".join([*pieces, text[done:]])


def _written_out(schema: dict[str, Any]) -> str:
    return to_lark(schema, schema.pop("x-guidance", {}).get("whitespace_pattern", _WHITESPACE))


def _try(tokenizer: llguidance.LLTokenizer, syntax: str, text: str) -> dict[str, str]:
    try:
        grammar = _convert(syntax, text)
    except Exception as error:  # the GBNF parser raises plain Exceptions
        return {"error": str(error)}
    # llguidance judges the schemas as they were given, so that a refusal is in their terms.
    problem = _problem(tokenizer, grammar)
    if not problem and (syntax == "json_schema" or (syntax != "regex" and "%json" in text)):
        grammar = llguidance.LLMatcher.grammar_from_lark(_with_all_spellings(syntax, text))
        problem = _problem(tokenizer, grammar)
    return {"error": problem} if problem else {"grammar": grammar}


def _problem(tokenizer: llguidance.LLTokenizer, grammar: str) -> str:
    limits = llguidance.LLParserLimits(verbose_errors=False)
    matcher = llguidance.LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()  # some limits are met only here
    return matcher.get_error()


def main() -> None:
    for limit, most in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, MEMORY_BYTES)):
        with suppress(ValueError, OSError):  # the hard limit is lower already
            resource.setrlimit(limit, (most, most))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    threading.stack_size(STACK_BYTES)
    try:
        tokenizer = llguidance.LLTokenizer(**json.loads(sys.stdin.readline()))
    except ValueError as error:
        print(json.dumps({"error": str(error)}), flush=True)
        return
    print("{}", flush=True)
    with ThreadPoolExecutor(1) as small_stack:
        for line in sys.stdin:
            order = json.loads(line)
            signal.setitimer(signal.ITIMER_REAL, order["seconds"])
            answer = small_stack.submit(_try, tokenizer, order["syntax"], order["text"]).result()
            signal.setitimer(signal.ITIMER_REAL, 0)
            print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
