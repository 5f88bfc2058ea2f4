"""Follows one sequence's output through its grammar. Nothing here holds the GIL while it parses."""

import threading
import time

from llguidance import LLExecutor, LLMatcher

from .grammar import Grammar, problem_of

_executors = threading.local()


class Matcher:
    """One sequence's parser. Its state depends only on its grammar and output, so it can always be rebuilt.

    One thread at a time may work on it. Another may only extend `output`.
    """

    def __init__(self, grammar: Grammar, output: list[int]) -> None:
        self.grammar, self.output = grammar, output[:]
        self.problem = ""  # why it cannot go on
        self.busy = False  # a background thread is working on it
        self.mask_seconds = 0.0  # the CPU time of `mask`
        self._mask = 0, grammar.first_mask  # with the number of tokens that it comes after
        self._origin: LLMatcher | None = grammar.start  # whose lexer it shares
        self._parser, self._consumed = grammar.start.deep_copy(), 0

    @property
    def mask(self) -> bytes | None:
        """For the token after `output`, if it has been computed ahead of a step."""
        length, mask = self._mask
        return mask if length == len(self.output) else None

    @property
    def settled(self) -> bool:
        return bool(self.problem or self.mask)

    def can_follow(self, grammar: Grammar, output: list[int]) -> bool:
        return grammar is self.grammar and output[: len(self.output)] == self.output

    def extend(self, output: list[int]) -> None:
        self.output += output[len(self.output) :]

    def work(self, seconds: float) -> None:
        """Work towards the mask for about this long. One token or mask can take much longer."""
        deadline = time.monotonic() + seconds
        try:
            while self._consumed < len(self.output) and not self._parser.is_error():
                _consume([self])
                if time.monotonic() > deadline:
                    return
            began = time.thread_time()
            mask = self._parser.compute_bitmask()
            self.mask_seconds = time.thread_time() - began
            if self._check():
                self._mask = self._consumed, mask
        except BaseException as error:  # a Rust panic is no Exception
            self.problem = f"the parser raised {type(error).__name__}"

    def _check(self) -> bool:
        """Whether its last mask is valid."""
        if not self._parser.is_error():
            return True
        if self._origin and self.grammar.replace_if_failed(self._origin):
            # Any sequence that shares the lexer may be to blame, so each starts over with its own.
            self._origin, self._parser, self._consumed = None, self.grammar.build(), 0
        else:
            self.problem = problem_of(self._parser)
        return False


def fill_masks(targets: list[tuple[Matcher, int]], address: int, mask_bytes: int, count: int) -> list[bool]:
    """Write each one's next mask at its index among `count` masks at `address`. Returns whether each is valid."""
    behind = [matcher for matcher, _ in targets]
    while behind := [each for each in behind if each._consumed < len(each.output)]:
        _consume(behind)
    parsers = [(matcher._parser, index) for matcher, index in targets]
    _executor().unsafe_compute_mask_ptr(parsers, address, mask_bytes, count)
    return [matcher._check() for matcher, _ in targets]


def _consume(matchers: list[Matcher]) -> None:
    """One token each. A failure stays in its parser."""
    moves = [(each._parser, each.output[each._consumed]) for each in matchers]
    if len(moves) == 1:  # llguidance releases the GIL only for a batch of several
        moves.append((matchers[0].grammar.inert.deep_copy(), 0))
    _executor().consume_token_par(moves)
    for each in matchers:
        each._consumed += 1


def _executor() -> LLExecutor:
    """Each thread has its own, or it would queue behind another's slow grammar."""
    if not hasattr(_executors, "own"):
        _executors.own = LLExecutor()
    return _executors.own
