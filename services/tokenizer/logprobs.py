"""Logprobs at the front door: what a request may ask for, and the answer in each API's shape."""

from typing import Any, NamedTuple

from kvbaton.v1 import inference_pb2
from kvbaton.v1.worker_pb2 import STATES_EACH, Score, Scoring

from . import limits
from .request import Request, brief, check_token_ids
from .vocabulary import Vocabulary

_LEAST = -9999.0  # JSON has no infinity; this is what OpenAI sends


class Scored(NamedTuple):
    token: int
    score: Score | None  # None for the prompt's first token, which nothing predicts


def scoring_for(request: Request, prompt_tokens: int, vocab_size: int) -> Scoring | None:
    scoring, start = _logprobs_for(request, prompt_tokens, vocab_size), request.options.hidden_states_from
    if start is None:
        return scoring
    if not -prompt_tokens <= start < prompt_tokens:
        problem = f"must be from {-prompt_tokens} to {prompt_tokens - 1} for this prompt, not {brief(start)}"
        raise request.invalid("hidden_states_from", problem)
    scoring = scoring or Scoring(first_position=prompt_tokens, states_only=True)
    scoring.first_position, scoring.states = (
        min(scoring.first_position, start % prompt_tokens + 1),
        STATES_EACH,
    )
    return scoring


def _logprobs_for(request: Request, prompt_tokens: int, vocab_size: int) -> Scoring | None:
    options = request.options
    start, chosen = options.prompt_logprobs_from, options.logprob_token_ids
    if options.logprobs is None:
        for name in ("prompt_logprobs_from", "logprob_token_ids", "logprob_text"):
            if getattr(options, name) not in (None, []):
                raise request.invalid(name, "needs logprobs to be set")
        return None
    most = min(limits.TOP_LOGPROBS, vocab_size)
    if not 0 <= options.logprobs <= most:
        raise request.invalid("logprobs", f"must be from 0 to {most}, not {brief(options.logprobs)}")
    if len(chosen) > limits.LOGPROB_TOKENS:
        raise request.invalid(
            "logprob_token_ids", f"has {len(chosen)} ids; the limit is {limits.LOGPROB_TOKENS}"
        )
    check_token_ids(chosen, vocab_size, request.name("logprob_token_ids"))
    if start is not None and not 0 <= start <= prompt_tokens:
        problem = f"must be from 0 to the prompt's length, {prompt_tokens}, not {brief(start)}"
        raise request.invalid("prompt_logprobs_from", problem)
    first = prompt_tokens if start is None else max(1, start)
    return Scoring(first_position=first, top=options.logprobs, token_ids=chosen)


class Speller:
    """Renders one request's scores. It counts text offsets, so give it the positions in order."""

    def __init__(self, vocabulary: Vocabulary, request: Request) -> None:
        self._bytes_of = vocabulary.bytes_of
        self._chosen = request.options.logprob_token_ids
        self._with_text = request.options.logprob_text is not False and vocabulary.spells
        self._offset = 0

    def for_grpc(self, scored: list[Scored]) -> list[inference_pb2.TokenLogprobs]:
        def entry(token: int, logprob: float | None) -> inference_pb2.Logprob:
            text = self._text(token) if self._with_text else ""
            return inference_pb2.Logprob(token_id=token, logprob=logprob, text=text)

        return [
            inference_pb2.TokenLogprobs(
                token=entry(token, score.logprob if score else None),
                top=map(entry, score.top_ids, score.top_logprobs) if score else (),
                chosen=map(entry, self._chosen, score.chosen_logprobs) if score else (),
            )
            for token, score in scored
        ]

    def for_chat(self, scored: list[Scored]) -> dict[str, Any]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            spelt = list(self._bytes_of(token)) if self._with_text else None
            return {"token": self._text(token), "logprob": max(logprob, _LEAST), "bytes": spelt}

        content = [
            entry(token, score.logprob)
            | {"top_logprobs": [entry(*pair) for pair in self._others(score).items()]}
            for token, score in scored
            if score
        ]
        return {"content": content}

    def for_completion(self, scored: list[Scored]) -> dict[str, Any]:
        offsets, tops = [], []
        for token, score in scored:
            offsets.append(self._offset)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in self._bytes_of(token))  # characters begun
            shown = self._others(score) | {token: score.logprob} if score else {}
            # Two tokens can have one text. The likelier is written last, so it stays.
            tops.append(
                {self._text(each): max(shown[each], _LEAST) for each in sorted(shown, key=shown.__getitem__)}
            )
        return {
            "tokens": [self._text(token) for token, _ in scored],
            "token_logprobs": [score and max(score.logprob, _LEAST) for _, score in scored],
            "top_logprobs": [dict(reversed(top.items())) or None for top in tops],
            "text_offset": offsets,
        }

    def _others(self, score: Score) -> dict[int, float]:
        pairs = zip(
            [*score.top_ids, *self._chosen], [*score.top_logprobs, *score.chosen_logprobs], strict=True
        )
        return dict(pairs)

    def _text(self, token: int) -> str:
        if not self._with_text:
            return f"token_id:{token}"
        data = self._bytes_of(token)
        try:
            return data.decode()
        except UnicodeDecodeError:  # part of a character
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
