"""Validates the options for logprobs and hidden states, and turns them into what a worker takes."""

from kvbaton.errors import brief
from kvbaton.v1.worker_pb2 import STATES_EACH, LogprobsParams

from ..protocol import limits
from ..protocol.request import Request, check_token_ids


def check_logprobs(request: Request, vocab_size: int) -> None:
    """Check all that does not depend on the prompt's length."""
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


def logprobs_params(request: Request, prompt_tokens: int) -> LogprobsParams | None:
    params, start = _logprobs_for(request, prompt_tokens), request.options.hidden_states_from
    if start is None:
        return params
    if not -prompt_tokens <= start < prompt_tokens:
        problem = f"must be from {-prompt_tokens} to {prompt_tokens - 1} for this prompt, not {brief(start)}"
        raise request.invalid("hidden_states_from", problem)
    params = params or LogprobsParams(first_position=prompt_tokens, states_only=True)
    params.first_position, params.states = (
        min(params.first_position, start % prompt_tokens + 1),
        STATES_EACH,
    )
    return params


def _logprobs_for(request: Request, prompt_tokens: int) -> LogprobsParams | None:
    options, start = request.options, request.options.prompt_logprobs_from
    if options.logprobs is None:
        return None
    if start is not None and not 0 <= start <= prompt_tokens:
        problem = f"must be from 0 to the prompt's length, {prompt_tokens}, not {brief(start)}"
        raise request.invalid("prompt_logprobs_from", problem)
    first = prompt_tokens if start is None else max(1, start)
    return LogprobsParams(first_position=first, top=options.logprobs, token_ids=options.logprob_token_ids)
