"""Logprobs and hidden states: what a request may ask for, and the text of scored tokens."""

from kvbaton.v1.worker_pb2 import STATES_EACH, LogprobsParams

from ..protocol import limits
from ..protocol.request import Request, brief, check_token_ids
from ..tokenization.tokenizer import Vocabulary


def check_logprobs(request: Request, vocab_size: int) -> None:
    """All that does not depend on the prompt's length."""
    options, chosen = request.options, request.options.logprob_token_ids
    if options.logprobs is None:
        for name in ("prompt_logprobs_from", "logprob_token_ids", "logprob_text"):
            if getattr(options, name) not in (None, []):
                raise request.invalid(name, "needs logprobs to be set")
        return
    most = min(limits.TOP_LOGPROBS, vocab_size)
    if not 0 <= options.logprobs <= most:
        raise request.invalid("logprobs", f"must be from 0 to {most}, not {brief(options.logprobs)}")
    if len(chosen) > limits.LOGPROB_TOKENS:
        raise request.invalid(
            "logprob_token_ids", f"has {len(chosen)} ids; the limit is {limits.LOGPROB_TOKENS}"
        )
    check_token_ids(chosen, vocab_size, request.name("logprob_token_ids"))


def scoring_for(request: Request, prompt_tokens: int) -> LogprobsParams | None:
    scoring, start = _logprobs_for(request, prompt_tokens), request.options.hidden_states_from
    if start is None:
        return scoring
    if not -prompt_tokens <= start < prompt_tokens:
        problem = f"must be from {-prompt_tokens} to {prompt_tokens - 1} for this prompt, not {brief(start)}"
        raise request.invalid("hidden_states_from", problem)
    scoring = scoring or LogprobsParams(first_position=prompt_tokens, states_only=True)
    scoring.first_position, scoring.states = (
        min(scoring.first_position, start % prompt_tokens + 1),
        STATES_EACH,
    )
    return scoring


def _logprobs_for(request: Request, prompt_tokens: int) -> LogprobsParams | None:
    options, start = request.options, request.options.prompt_logprobs_from
    if options.logprobs is None:
        return None
    if start is not None and not 0 <= start <= prompt_tokens:
        problem = f"must be from 0 to the prompt's length, {prompt_tokens}, not {brief(start)}"
        raise request.invalid("prompt_logprobs_from", problem)
    first = prompt_tokens if start is None else max(1, start)
    return LogprobsParams(first_position=first, top=options.logprobs, token_ids=options.logprob_token_ids)


class LogprobFormatter:
    """Spells the tokens in one request's logprobs."""

    def __init__(self, vocabulary: Vocabulary, request: Request) -> None:
        self.bytes_of = vocabulary.bytes_of
        self.chosen = request.options.logprob_token_ids
        self.with_text = request.options.logprob_text is not False and vocabulary.spells

    def text(self, token: int) -> str:
        if not self.with_text:
            return f"token_id:{token}"
        data = self.bytes_of(token)
        try:
            return data.decode()
        except UnicodeDecodeError:  # part of a character
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
