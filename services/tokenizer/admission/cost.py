"""What a call will cost, worked out before any worker sees it, and the limits on that."""

from collections.abc import Sequence
from typing import NamedTuple

import grpc

from kvbaton.errors import RequestError

from ..protocol import limits
from ..protocol.request import Pooled, Request
from .budget import Account, mebibytes

# In a response, roughly as JSON has them.
POSITION_BYTES = 128  # a token with its logprob
LOGPROB_BYTES = 32  # each token that is listed beside it
NUMBER_BYTES = 16  # a number of a vector, or a token of a prompt that is repeated
# In memory.
SEQUENCE_BYTES = 12 * 2**10
PROMPT_TOKEN_BYTES = 12
OUTPUT_TOKEN_BYTES = 16
POSITION_OVERHEAD_BYTES = 56  # for each serialized PositionLogprobs, beside its content


class Cost(NamedTuple):
    """The tokens and the memory that a request, or a whole call, is known to need."""

    prompt_tokens: int  # with those of images
    response_bytes: int  # of logprobs, vectors and repeated prompts
    media_bytes: int  # held until the workers are done
    logprob_bytes: int  # of the prompts; held until they have been read

    @property
    def bulk_bytes(self) -> int:
        return self.media_bytes + self.logprob_bytes


def cost_of(request: Request, prompt_tokens: int, media_bytes: int, hidden_size: int) -> Cost:
    """Only output that is certain counts. Most outputs end long before `max_tokens`, and are metered as they come."""
    options, response, held = request.options, 0, 0
    output = (options.ignore_eos and options.max_tokens) or options.min_tokens
    if options.logprobs is not None:
        start, listed = options.prompt_logprobs_from, options.logprobs + len(options.logprob_token_ids)
        positions = 0 if start is None else max(0, prompt_tokens - start)
        response += (positions + output) * (POSITION_BYTES + LOGPROB_BYTES * listed)
        held += positions * (POSITION_OVERHEAD_BYTES + 8 * listed)
    if (start := options.hidden_states_from) is not None:
        states = min(prompt_tokens, -start) if start < 0 else max(0, prompt_tokens - start)
        response += (states + output) * hidden_size * NUMBER_BYTES
        held += states * (POSITION_OVERHEAD_BYTES + 4 * hidden_size)
    if isinstance(request.prompt, Pooled) and request.prompt.second is None:
        response += hidden_size * NUMBER_BYTES
    if request.repeats_prompt:
        response += prompt_tokens * NUMBER_BYTES
    return Cost(prompt_tokens, options.n * response, media_bytes, held)


def most_prompt_tokens(context_length: int) -> int:
    return max(limits.CALL_TOKENS, context_length)


def check_cost(costs: Sequence[Cost], context_length: int, account: Account) -> Cost:
    """Returns the sum."""
    total = Cost(*map(sum, zip(*costs, strict=True)))
    if total.prompt_tokens > most_prompt_tokens(context_length):
        raise too_many_tokens(context_length)
    for what, size, most, remedy in (
        (
            "the answer would be about",
            total.response_bytes,
            account.response_limit,
            "fewer logprobs, tokens or samples",
        ),
        (
            "its images and logprobs would take",
            total.bulk_bytes,
            account.budget.bulk_limit,
            "fewer of them, or smaller images,",
        ),
    ):
        if size > most:
            raise too_large(
                f"{what} {mebibytes(size)}; the limit is {mebibytes(most)}, "
                f"which follows --request-memory-mib. Ask for {remedy} in one call"
            )
    return total


def too_many_tokens(context_length: int) -> RequestError:
    return too_large(
        f"its prompts together have more tokens than the limit of {most_prompt_tokens(context_length)}"
    )


def too_large(problem: str) -> RequestError:
    return RequestError(grpc.StatusCode.INVALID_ARGUMENT, f"the call is too large: {problem}")
