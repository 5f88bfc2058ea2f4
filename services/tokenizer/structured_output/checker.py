"""Compiles grammars in a subprocess, where a crash or a timeout harms no other request."""

import logging
import multiprocessing
import os
import re
import signal
import weakref
from collections.abc import Callable
from concurrent.futures import wait
from concurrent.futures.process import BrokenProcessPool
from typing import Any, Literal, TypeVar

from pebble import ProcessExpired, ProcessPool

from . import child

log = logging.getLogger(__name__)
T = TypeVar("T")
Syntax = Literal["regex", "ebnf", "json_schema", "lark"]
_REASON_CHARACTERS = 300
_QUOTED_SOURCE = re.compile(r"\s*(\d+ )?\|")  # lines of the generated grammar, which the caller never saw


class BadGrammar(Exception):
    """The grammar is at fault. The message completes a sentence that starts with the option's name."""


class CheckerLost(Exception):
    """The subprocess did not start, or was killed from outside. The grammar may be fine."""


def configure_subprocesses() -> None:
    """Set the environment that `multiprocessing`'s children inherit. Call it once at start-up."""
    os.environ["PYTHONSAFEPATH"] = "1"  # import nothing from the working directory
    # A service ends with os._exit. The resource tracker then frees the pools' semaphores, and would warn of a leak.
    filters = (os.environ.get("PYTHONWARNINGS"), "ignore:resource_tracker")
    os.environ["PYTHONWARNINGS"] = ",".join(filter(None, filters))


class Checker:
    """One subprocess, started on first use, for one thread at a time. Every call blocks.

    It has a pool to itself, because a pool's processes share a lock that a killed one could take with it.
    """

    def __init__(self, tokenizer: Callable[[], dict[str, Any]]) -> None:
        """`tokenizer` returns the arguments of an `LLTokenizer`."""
        self._tokenizer = tokenizer
        self._pool: ProcessPool | None = None
        self._has_tokenizer = False

    def check(self, syntax: Syntax, text: str, seconds: float, answer: str = "") -> str:
        """Return the grammar in Lark, with the term `answer` as its rule of that name."""
        try:
            return self._check(syntax, text, seconds, answer)
        except BrokenProcessPool:  # the process died while it was idle
            pass
        try:
            return self._check(syntax, text, seconds, answer)
        except BrokenProcessPool:
            raise CheckerLost("its process does not start") from None

    def _check(self, syntax: Syntax, text: str, seconds: float, answer: str) -> str:
        if not self._has_tokenizer:
            self._load_tokenizer()
        try:
            return self._call(child.check, syntax, text, seconds, answer)
        except ValueError as error:
            raise BadGrammar(f"cannot be compiled: {_reason(str(error))}") from None
        except ProcessExpired as error:
            self._has_tokenizer = False  # the pool starts a new process
            if -error.exitcode == signal.SIGALRM:
                raise BadGrammar(f"took longer to compile than the limit of {seconds:g} s") from None
            if -error.exitcode in (signal.SIGKILL, signal.SIGTERM):
                raise CheckerLost("it was killed") from None
            raise BadGrammar("is too deep or too large to compile") from None

    def _load_tokenizer(self) -> None:
        try:
            self._call(child.load_tokenizer, self._tokenizer())
        except ValueError as error:
            raise BadGrammar(f"cannot be used with this model's tokenizer: {_reason(str(error))}") from None
        except ProcessExpired as error:
            raise CheckerLost(f"it exited with status {error.exitcode}") from None
        self._has_tokenizer = True

    def _call(self, function: Callable[..., T], *arguments: Any) -> T:
        if self._pool is None:
            # "spawn", because a process that has gRPC threads must not fork.
            self._pool = ProcessPool(
                1, initializer=child.confine, context=multiprocessing.get_context("spawn")
            )
            self._stop_pool = weakref.finalize(self, _stop, self._pool)
        try:
            future = self._pool.schedule(function, arguments)
            while not wait([future], 1).done:  # a pool that breaks as it gets a task never resolves it
                if not self._pool.active:
                    raise BrokenProcessPool
            return future.result()
        except ProcessExpired:
            raise
        except (RuntimeError, OSError) as error:
            log.warning("the process that checks grammars is lost, or cannot start: %r", error)
            self._stop_pool()
            self._pool, self._has_tokenizer = None, False
            raise BrokenProcessPool from None


def _stop(pool: ProcessPool) -> None:
    pool.stop()
    pool.join()


def _reason(error: str) -> str:
    lines = [line for line in error.splitlines() if not _QUOTED_SOURCE.match(line)]
    reason, half = " ".join(" ".join(lines).split()), _REASON_CHARACTERS // 2
    # The cause of a regex error comes after the regex.
    reason = reason if len(reason) <= 2 * half else f"{reason[:half]} ... {reason[-half:]}"
    return reason.encode(errors="replace").decode()
