"""Compiles grammars for the model's vocabulary."""

import threading
from functools import lru_cache

from grpc import StatusCode
from llguidance import LLMatcher, LLTokenizer

from kvbaton.checkpoint import Checkpoint
from kvbaton.errors import RequestError
from kvbaton.tokenizer_loader import load_tokenizer

_KEPT_GRAMMARS, _KEPT_TOKENIZERS = 128, 4


class Grammars:
    def __init__(self, checkpoint: Checkpoint, vocabulary: int, trust_remote_code: bool) -> None:
        self._checkpoint, self._trust_remote_code = checkpoint, trust_remote_code
        self._width = vocabulary  # or the tokenizer's size, once that is known to be larger
        self._building = threading.Lock()
        self._tokenizer = lru_cache(_KEPT_TOKENIZERS)(self._build_tokenizer)
        self._matcher = lru_cache(_KEPT_GRAMMARS)(self._build_matcher)

    @property
    def mask_words(self) -> int:
        return (self._width + 31) // 32

    def compile(self, grammar: str, end_token_ids: list[int]) -> LLMatcher:
        return self._matcher(grammar, tuple(sorted(set(end_token_ids))))

    def _build_matcher(self, grammar: str, ends: tuple[int, ...]) -> LLMatcher:
        with self._building:
            tokenizer = self._tokenizer(ends)
        try:
            matcher = LLMatcher(tokenizer, grammar, log_level=0)
        except ValueError as error:
            raise _refusal(f"the grammar is not valid: {error}") from None
        matcher.compute_bitmask()  # the dearest mask: copies inherit the lexer states that it builds
        if matcher.is_error():
            raise _refusal(f"the grammar is not valid: {problem_of(matcher)}")
        return matcher

    def _build_tokenizer(self, ends: tuple[int, ...]) -> LLTokenizer:
        if not ends:
            raise _refusal("a grammar needs an end token, and the model has none")
        try:
            loaded = load_tokenizer(self._checkpoint, trust_remote_code=self._trust_remote_code)
            tokenizer = loaded.backend_tokenizer
            tokenizer.no_padding()
            tokenizer.no_truncation()
            self._width = max(self._width, tokenizer.get_vocab_size())
            return LLTokenizer(tokenizer.to_str(), n_vocab=self._width, eos_token=list(ends))
        except Exception as error:  # the tokenizers library raises the base class
            reason = " ".join(str(error).split())[:300]
            raise _refusal(f"the model's tokenizer cannot serve a grammar: {reason}") from None


def problem_of(matcher: LLMatcher) -> str:
    """Its error, without the dump of its state."""
    return matcher.get_error().partition("<state>")[0].strip()[:1000]


def _refusal(message: str) -> RequestError:
    return RequestError(StatusCode.INVALID_ARGUMENT, message, field="grammar")
