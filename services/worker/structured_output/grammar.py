"""Compiles grammars for the model's vocabulary."""

import threading
import time
from contextlib import suppress
from functools import cached_property, lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from kvbaton.checkpoint.checkpoint import Checkpoint
from kvbaton.checkpoint.tokenizer_loader import end_token_ids, load_vocabulary
from kvbaton.errors import RequestError, StartupError

from ..protocol.refusals import invalid

_KEPT_GRAMMARS, _KEPT_TOKENIZERS = 128, 4
_SLOW_SECONDS = 0.001  # of CPU time for a mask
# With a tenth of this fuel, which is the default, a string with several patterns fails in the middle of an output.
_LIMITS = LLParserLimits(step_lexer_fuel=2_000_000, verbose_errors=False)


class Grammar:
    """A compiled grammar. Sequences copy `start`, and the copies share its lexer, which grows as they use it."""

    def __init__(self, tokenizer: LLTokenizer, text: str, prefix: tuple[int, ...] = ()) -> None:
        self._tokenizer, self._text, self._prefix = tokenizer, text, list(prefix)
        self.mask_words = -(-tokenizer.vocab_size // 32)
        self._replacing = threading.Lock()
        self.last_served = 0.0  # by a background thread
        self.inert = LLMatcher(tokenizer, "{", log_level=0, limits=_LIMITS)  # has failed, so it does nothing
        self.start = self.build()
        began = time.thread_time()
        self.first_mask = self.start.compute_bitmask()
        self.note_mask(time.thread_time() - began)

    def build(self) -> LLMatcher:
        matcher = LLMatcher(self._tokenizer, self._text, log_level=0, limits=_LIMITS)
        if self._prefix and matcher.validate_tokens(self._prefix) == len(self._prefix):
            matcher.consume_tokens(self._prefix)
        return matcher

    def note_mask(self, seconds: float) -> None:
        self.slow = seconds > _SLOW_SECONDS

    def replace_if_failed(self, start: LLMatcher) -> bool:
        """A lexer that has met a limit, or has panicked, fails every copy from then on."""
        probe = start.deep_copy()
        probe.compute_bitmask()
        with self._replacing:
            if probe.is_error() and start is self.start:
                self.start = self.build()
        return probe.is_error()


class Grammars:
    """Compiles grammars and keeps the recent ones."""

    def __init__(self, checkpoint: Checkpoint, vocabulary: int, trust_remote_code: bool) -> None:
        self._checkpoint, self._trust_remote_code = checkpoint, trust_remote_code
        self._width = vocabulary  # grows to the tokenizer's size if that is larger
        self._building = threading.Lock()
        self._tokenizer = lru_cache(_KEPT_TOKENIZERS)(self._build_tokenizer)
        self._grammar = lru_cache(_KEPT_GRAMMARS)(self._build_grammar)

    def prepare(self) -> None:
        """Build llguidance's tokenizer now. That holds the GIL for up to a second, which would pause every
        stream at the first grammar. If it fails, that grammar will say why.
        """
        if (self._checkpoint.folder / "tokenizer.json").is_file() and not self._trust_remote_code:
            with suppress(RequestError, StartupError, OSError, ValueError):
                self.decode([])

    def compile(self, grammar: str, end_token_ids: list[int], prefix: tuple[int, ...] = ()) -> Grammar:
        return self._grammar(grammar, tuple(sorted(set(end_token_ids))), prefix)

    def decode(self, token_ids: list[int]) -> bytes:
        """With the text of special tokens."""
        return self._usual_tokenizer.decode_bytes(token_ids)

    @cached_property
    def _usual_tokenizer(self) -> LLTokenizer:
        with self._building:
            end = load_vocabulary(self._checkpoint, trust_remote_code=self._trust_remote_code).end_token_id
            return self._tokenizer(tuple(sorted(end_token_ids(self._checkpoint, end, self._width))))

    def _build_grammar(self, text: str, ends: tuple[int, ...], prefix: tuple[int, ...]) -> Grammar:
        with self._building:
            tokenizer = self._tokenizer(ends)
        try:
            grammar = Grammar(tokenizer, text, prefix)
        except BaseException as error:  # a Rust panic is no Exception
            raise _refusal(f"the grammar is not valid: {error}") from None
        if grammar.start.is_error():
            raise _refusal(f"the grammar is not valid: {problem_of(grammar.start)}")
        return grammar

    def _build_tokenizer(self, ends: tuple[int, ...]) -> LLTokenizer:
        if not ends:
            raise _refusal("a grammar needs an end token, and the model has none")
        try:
            saved = load_vocabulary(self._checkpoint, trust_remote_code=self._trust_remote_code)
            self._width = max(self._width, saved.size)
            return LLTokenizer(saved.json, n_vocab=self._width, eos_token=list(ends))
        except Exception as error:  # whatever its files make the libraries raise
            reason = " ".join(str(error).split())[:300]
            raise _refusal(f"the model's tokenizer cannot serve a grammar: {reason}") from None


def problem_of(matcher: LLMatcher) -> str:
    """It may quote the grammar or the output, so it is for the client alone."""
    return matcher.get_error().partition("<backtrace>")[0].replace("<non-verbose/>", "").strip()[:1000]


def _refusal(message: str) -> RequestError:
    return invalid(message, "grammar")
