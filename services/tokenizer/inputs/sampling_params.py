"""Sampling options: their ranges, their defaults, and the TokenChoice that they come to."""

import json
import secrets
from collections.abc import Mapping, Set
from typing import Any, NamedTuple

from kvbaton.errors import StartupError
from kvbaton.v1.worker_pb2 import TokenChoice

from ..protocol import limits
from ..protocol.request import Request, brief, check_token_ids

_TINY = 1e-37  # workers compute in float32, where less than this turns into 0
_GREEDY_BELOW = 1e-5  # dividing logits by less could overflow, and would pick the same token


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


def token_choice(
    request: Request, defaults: Mapping[str, Any], end_token_ids: Set[int], vocab_size: int
) -> TokenChoice:
    options, values = request.options, dict(defaults)
    for name, allowed in _RANGES.items():
        if (value := getattr(options, name)) is not None:
            if problem := allowed.problem(value):
                raise request.invalid(name, problem)
            values[name] = value
    if values["temperature"] < _GREEDY_BELOW:
        values["temperature"] = 0
    values["top_k"] = int(values["top_k"]) if 0 < values["top_k"] < vocab_size else 0
    stops = {*options.stop_token_ids, *(() if options.ignore_eos else end_token_ids)}
    if options.min_tokens and len(stops) >= vocab_size:
        raise request.invalid("stop_token_ids", "leave no token to sample before min_tokens")
    choice = TokenChoice(**values, stop_token_ids=sorted(stops), min_tokens=options.min_tokens)
    if options.logit_bias:
        choice.logit_bias.update(_logit_bias(request, vocab_size))
    if options.logit_processor:
        choice.logit_processor = options.logit_processor
        choice.logit_processor_params = json.dumps(options.logit_processor_params)
        for name in ("logit_processor", "logit_processor_params"):
            if (size := len(getattr(choice, name))) > limits.PROCESSOR_CHARACTERS:
                raise request.invalid(
                    name, f"has {size} characters; the limit is {limits.PROCESSOR_CHARACTERS}"
                )
    elif options.logit_processor_params:
        raise request.invalid("logit_processor_params", "need a logit_processor")
    return choice


def seed_of(request: Request) -> int:
    seed = secrets.randbits(64) if request.options.seed is None else request.options.seed
    if not -(2**63) <= seed < 2**64:
        raise request.invalid("seed", f"must fit in 64 bits, and {brief(seed)} does not")
    return seed % 2**64


def _logit_bias(request: Request, vocab_size: int) -> dict[int, float]:
    given = request.options.logit_bias
    if len(given) > limits.BIASED_TOKENS:
        raise request.invalid("logit_bias", f"has {len(given)} tokens; the limit is {limits.BIASED_TOKENS}")
    biases = {}
    for key, bias in given.items():
        if not (key.isascii() and key.isdecimal() and len(key) < 12):
            raise request.invalid("logit_bias", f"has the key {brief(key)}, which is no token id")
        if not -100 <= bias <= 100:
            raise request.invalid("logit_bias", f"must have values from -100 to 100, not {brief(bias)}")
        biases[int(key)] = bias
    check_token_ids(list(biases), vocab_size, request.name("logit_bias"))
    return biases
