"""Drives one process of child.py. Every call blocks."""

import json
import re
import signal
import subprocess
import sys
import weakref
from contextlib import suppress
from typing import Any, Literal

Syntax = Literal["regex", "ebnf", "json_schema", "lark"]
_REASON_CHARACTERS = 300
_QUOTED_SOURCE = re.compile(r"\s*(\d+ )?\|")  # lines of the generated grammar, which the caller never saw


class BadGrammar(Exception):
    """The message completes a sentence that starts with the option's name."""


class CheckerLost(Exception):
    """The process did not start, or was ended from outside. It says nothing about the grammar."""


class Checker:
    def __init__(self, tokenizer: dict[str, Any]) -> None:
        """Takes the arguments of an `LLTokenizer`."""
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.child"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # it ends when its input does, not on the terminal's Ctrl-C
            )
        except OSError as error:
            raise CheckerLost(str(error)) from None
        self.close = weakref.finalize(self, _end, self._process)
        answer = self._ask(tokenizer)
        if answer is None:
            raise CheckerLost(f"it exited with status {self._process.returncode}")
        if "error" in answer:
            raise BadGrammar(f"cannot be used with this model's tokenizer: {_reason(answer['error'])}")

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def check(self, syntax: Syntax, text: str, seconds: float) -> str:
        """The grammar as `LLMatcher` takes it."""
        answer = self._ask({"syntax": syntax, "text": text, "seconds": seconds})
        if answer is None:
            if -self._process.returncode == signal.SIGALRM:
                raise BadGrammar(f"took longer to compile than the limit of {seconds:g} s")
            if -self._process.returncode in (signal.SIGKILL, signal.SIGTERM):
                raise CheckerLost("it was killed")
            raise BadGrammar("is too deep or too large to compile")
        if "error" in answer:
            raise BadGrammar(f"cannot be compiled: {_reason(answer['error'])}")
        return answer["grammar"]

    def _ask(self, message: dict[str, Any]) -> dict[str, str] | None:
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps(message).encode() + b"\n")
            self._process.stdin.flush()
            if (line := self._process.stdout.readline()).endswith(b"\n"):
                return json.loads(line)
        self._process.wait()
        return None


def _end(process: subprocess.Popen[bytes]) -> None:
    with suppress(BrokenPipeError), process:
        process.kill()


def _reason(error: str) -> str:
    lines = [line for line in error.splitlines() if not _QUOTED_SOURCE.match(line)]
    reason, half = " ".join(" ".join(lines).split()), _REASON_CHARACTERS // 2
    # The cause of a regex error comes after the regex.
    reason = reason if len(reason) <= 2 * half else f"{reason[:half]} ... {reason[-half:]}"
    return reason.encode(errors="replace").decode()
