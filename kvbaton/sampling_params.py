"""Sampling options: what a request may ask for, and the checked parameters that a worker gets.

A new option is declared and checked here, applied by a logits processor in the worker's sampling/, and named in
inference.proto and the client. Everything in between passes it on without knowing it.
"""

import json
import secrets
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from .errors import InvalidOption, StartupError, brief

BIASED_TOKENS = 4096
PROCESSOR_CHARACTERS = 2**16
BAD_WORDS, BAD_WORD_CHARACTERS, BAD_WORD_TOKENS = 512, 256, 4096  # the tokens are those of all words together
END_OF_WORD = -1
_TINY = 1e-37  # workers compute in float32, where less than this turns into 0
_GREEDY_BELOW = 1e-5  # dividing logits by less could overflow, and would pick the same token


class SamplingOptions(msgspec.Struct, kw_only=True):
    """The options as a request gives them, not yet checked. None asks for the default."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    seed: int | None = None
    min_tokens: int = 0
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    logit_bias: dict[str, float] = {}  # JSON has only strings for keys
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] = []
    logit_processor: str = ""
    logit_processor_params: dict[str, Any] = {}


class ThinkingBudget(msgspec.Struct, frozen=True, array_like=True):
    """Once the output has `tokens` tokens, a thought that is still open is closed."""

    tokens: int
    opening: str  # "" if the prompt has opened the thought
    closing: str
    closing_token_ids: tuple[int, ...]  # may have whitespace around `closing`


class SamplingParams(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """The checked options. The seed travels apart, so that the samples of a request can share one of these.

    Defaults are left out on the wire, so during an upgrade an older worker fails only requests that use a newer option.
    """

    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # on tokens of the prompt and the output
    frequency_penalty: float = 0.0  # on tokens of the output
    presence_penalty: float = 0.0  # on tokens of the output
    stop_token_ids: frozenset[int] = frozenset()
    min_tokens: int = 0  # no stop token is sampled while the output is shorter
    logit_bias: tuple[tuple[int, float], ...] = ()
    # Both are packed int32, which costs a worker nothing to decode however long they are.
    allowed_token_ids: bytes = b""
    bad_words: bytes = b""  # the tokens of each spelling, then END_OF_WORD
    logit_processor: str = ""  # the name of a plug-in
    logit_processor_params: str = "{}"  # as JSON
    grammar_source: str = ""  # for llguidance
    end_token_ids: tuple[int, ...] = ()  # may end the output once the grammar is complete
    grammar_prefix: tuple[int, ...] = ()  # the grammar goes on from these tokens, if it can start with them
    thinking_budget: ThinkingBudget | None = None

    @property
    def penalised(self) -> bool:
        return (self.repetition_penalty, self.frequency_penalty, self.presence_penalty) != (1, 0, 0)

    @property
    def depends_on_output(self) -> bool:
        """Whether sampling reads the tokens so far. A speculative step cannot then overlap with the one before."""
        return any(
            (self.penalised, self.bad_words, self.logit_processor, self.grammar_source, self.thinking_budget)
        )

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @staticmethod
    def decode(data: bytes) -> "SamplingParams":
        return msgspec.msgpack.decode(data, type=SamplingParams) if data else SamplingParams()


class SamplingContext(NamedTuple):
    """What checking the options needs to know about the model."""

    defaults: Mapping[str, Any]
    end_token_ids: frozenset[int]
    vocab_size: int
    tokenize: Callable[[list[str]], list[list[int]]] | None  # None with --skip-tokenizer


class _Range(NamedTuple):
    default: float
    least: float
    most: float

    def problem(self, value: float) -> str | None:
        if not self.least <= value <= self.most:  # true of NaN as well
            return f"must be from {self.least} to {self.most}, not {brief(value)}"
        if 0 < abs(value) < _TINY:
            return f"must be 0 or at least {_TINY} in size, not {value}"
        return None


_RANGES = {
    "temperature": _Range(1, 0, 100),
    "top_k": _Range(0, -1, 2**31 - 1),  # other servers spell "off" as -1
    "top_p": _Range(1, _TINY, 1),
    "min_p": _Range(0, 0, 1),
    "repetition_penalty": _Range(1, 0.01, 100),
    "frequency_penalty": _Range(0, -2, 2),
    "presence_penalty": _Range(0, -2, 2),
}


def sampling_defaults(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    """The model's own defaults, and OpenAI's where it has none."""
    defaults = {name: allowed.default for name, allowed in _RANGES.items()}
    for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty"):
        value = generation_config.get(name)
        if value is not None:
            problem = _RANGES[name].problem(value) if isinstance(value, int | float) else "must be a number"
            if problem:
                raise StartupError(f"{name} in generation_config.json {problem}")
            defaults[name] = value
    if generation_config.get("do_sample") is False:
        defaults["temperature"] = 0
    return defaults


def resolve(options: SamplingOptions, model: SamplingContext) -> SamplingParams:
    """Check the options and fill in their defaults. Raises InvalidOption."""
    stops = frozenset({*options.stop_token_ids, *(() if options.ignore_eos else model.end_token_ids)})
    allowed, bad_words = _allowed_tokens(options, model.vocab_size), _bad_words(options.bad_words, model)
    _check_some_token_is_left(
        allowed, bad_words, stops if options.min_tokens else frozenset(), model.vocab_size
    )
    return SamplingParams(
        **_numbers(options, model),
        stop_token_ids=stops,
        min_tokens=options.min_tokens,
        logit_bias=_logit_bias(options.logit_bias, model.vocab_size),
        allowed_token_ids=array("i", allowed).tobytes(),
        bad_words=b"".join(array("i", [*word, END_OF_WORD]).tobytes() for word in bad_words),
        logit_processor=options.logit_processor,
        logit_processor_params=_processor_params(options),
    )


def seed_of(options: SamplingOptions) -> int:
    """The request's seed or a random one, as 64 unsigned bits."""
    seed = secrets.randbits(64) if options.seed is None else options.seed
    if not -(2**63) <= seed < 2**64:
        raise InvalidOption("seed", f"must fit in 64 bits, and {brief(seed)} does not")
    return seed % 2**64


def check_token_ids(token_ids: Sequence[int], vocab_size: int, option: str) -> None:
    for token in (min(token_ids), max(token_ids)) if token_ids else ():
        if not 0 <= token < vocab_size:
            raise InvalidOption(
                option, f"has the token id {brief(token)}; ids are from 0 to {vocab_size - 1}"
            )


def _check_size(option: str, size: int, most: int, unit: str) -> None:
    if size > most:
        raise InvalidOption(option, f"has {size} {unit}; the limit is {most}")


def _numbers(options: SamplingOptions, model: SamplingContext) -> dict[str, Any]:
    values = dict(model.defaults)
    for name, allowed in _RANGES.items():
        if (value := getattr(options, name)) is not None:
            if problem := allowed.problem(value):
                raise InvalidOption(name, problem)
            values[name] = value
    values = {name: float(value) for name, value in values.items()}
    if values["temperature"] < _GREEDY_BELOW:
        values["temperature"] = 0.0
    values["top_k"] = int(values["top_k"]) if 0 < values["top_k"] < model.vocab_size else 0
    return values


def _logit_bias(given: Mapping[str, float], vocab_size: int) -> tuple[tuple[int, float], ...]:
    _check_size("logit_bias", len(given), BIASED_TOKENS, "tokens")
    biases = {}
    for key, bias in given.items():
        if not (key.isascii() and key.isdecimal() and len(key) < 12):
            raise InvalidOption("logit_bias", f"has the key {brief(key)}, which is no token id")
        if not -100 <= bias <= 100:
            raise InvalidOption("logit_bias", f"must have values from -100 to 100, not {brief(bias)}")
        biases[int(key)] = bias
    check_token_ids(list(biases), vocab_size, "logit_bias")
    return tuple(sorted(biases.items()))


def _processor_params(options: SamplingOptions) -> str:
    if options.logit_processor_params and not options.logit_processor:
        raise InvalidOption("logit_processor_params", "need a logit_processor")
    params = json.dumps(options.logit_processor_params)
    _check_size("logit_processor", len(options.logit_processor), PROCESSOR_CHARACTERS, "characters")
    _check_size("logit_processor_params", len(params), PROCESSOR_CHARACTERS, "characters")
    return params


def _allowed_tokens(options: SamplingOptions, vocab_size: int) -> set[int]:
    if (given := options.allowed_token_ids) is None:
        return set()
    if not given:
        raise InvalidOption("allowed_token_ids", "must not be empty; leave it out to allow every token")
    _check_size("allowed_token_ids", len(given), vocab_size, "ids")
    check_token_ids(given, vocab_size, "allowed_token_ids")
    return set(given)


def _bad_words(words: list[str], model: SamplingContext) -> list[tuple[int, ...]]:
    """The tokens of each word as it starts a text, and as it follows a space."""
    if not words:
        return []
    if not model.tokenize:
        raise InvalidOption("bad_words", "needs a tokenizer, and this server has --skip-tokenizer")
    _check_size("bad_words", len(words), BAD_WORDS, "words")
    spellings = []
    for word in words:
        if not 1 <= len(word) <= BAD_WORD_CHARACTERS:
            raise InvalidOption(
                "bad_words", f"must have from 1 to {BAD_WORD_CHARACTERS} characters each, not {len(word)}"
            )
        spellings += [bare, f" {bare}"] if (bare := word.lstrip()) else [word]
    encoded = model.tokenize(spellings)
    for spelling, tokens in zip(spellings, encoded, strict=True):
        if not tokens:
            raise InvalidOption("bad_words", f"has {brief(spelling)}, for which the tokenizer gives no token")
    # The model cannot write a token that only the tokenizer has.
    distinct = sorted({tuple(tokens) for tokens in encoded if max(tokens) < model.vocab_size})
    _check_size("bad_words", sum(map(len, distinct)), BAD_WORD_TOKENS, "tokens")
    return distinct


def _check_some_token_is_left(
    allowed: set[int], bad_words: list[tuple[int, ...]], held_stops: frozenset[int], vocab_size: int
) -> None:
    """`held_stops` are the stop tokens that min_tokens bans at first."""

    def bans_all(banned: set[int] | frozenset[int]) -> bool:
        return allowed <= banned if allowed else len(banned) >= vocab_size

    banned = {word[0] for word in bad_words if len(word) == 1}
    if bans_all(banned):
        raise InvalidOption("bad_words", "leave no token to sample")
    if bans_all(banned | held_stops):
        option = "allowed_token_ids" if allowed else "stop_token_ids"
        raise InvalidOption(option, "leave no token to sample before min_tokens")
