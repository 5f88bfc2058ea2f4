"""Refuses what no worker should see. Each error names the field and the limit."""

from collections.abc import Sequence

from kvbaton.config.settings import TokenizerSettings
from kvbaton.errors import ContextLengthExceeded, brief

from ..model_info import ModelInfo
from ..protocol import limits
from ..protocol.request import Chat, Embeddings, Pooled, Request, check_token_ids, invalid
from ..sessions.keeper import check_session_options


def check_batch_size(size: int, name: str) -> None:
    if not 1 <= size <= limits.BATCH_SIZE:
        raise invalid(name, f"must have from 1 to {limits.BATCH_SIZE} items, not {size}")


def check_chat_length(messages: int, name: str) -> None:
    if not 1 <= messages <= limits.MESSAGES:
        problem = f"must have from 1 to {limits.MESSAGES} items, not {messages}"
        raise ContextLengthExceeded.of(name, problem) if messages else invalid(name, problem)


def check_call(requests: Sequence[Request]) -> None:
    """Check the ids and `n`, before any state is created for each sample."""
    for request in requests:
        check_request_id(request.request_id, request.name("request_id"))
        if not 1 <= request.options.n <= limits.SAMPLES:
            raise request.invalid("n", f"must be from 1 to {limits.SAMPLES}, not {brief(request.options.n)}")
    if (total := sum(request.options.n for request in requests)) > limits.BATCH_SIZE:
        raise invalid("n", f"makes {total} answers for this batch; the limit is {limits.BATCH_SIZE}")


def check_tokenizer(model: ModelInfo, name: str) -> None:
    if not model.vocabulary.has_text:
        raise invalid(name, "needs a tokenizer, and this server has --skip-tokenizer")


def check_request_id(request_id: str, name: str) -> None:
    """It goes into logs and headers as it is."""
    most = limits.REQUEST_ID_CHARACTERS
    if len(request_id) > most or not (request_id.isascii() and request_id.isprintable()):
        raise invalid(name, f"must be at most {most} printable ASCII characters")


def check_prompt(request: Request, model: ModelInfo) -> None:
    prompt, options = request.prompt, request.options
    if isinstance(prompt.first if isinstance(prompt, Pooled) else prompt, str | Chat):
        check_tokenizer(model, request.name("prompt"))
    if isinstance(prompt, Chat):
        check_chat_length(len(prompt.messages), request.name("prompt"))
        return
    for name in (
        "add_generation_prompt",
        "continue_final_message",
        "chat_template_kwargs",
        "mm_processor_kwargs",
        "separate_reasoning",
    ):
        if getattr(options, name):
            raise request.invalid(name, "applies only to chat messages")
    if isinstance(prompt, list | Embeddings) and options.add_special_tokens:
        raise request.invalid("add_special_tokens", "does not apply to token ids or embeddings")
    if isinstance(prompt, Embeddings):
        if len(prompt.data) % (4 * model.hidden_size):
            problem = f"has {len(prompt.data)} bytes; each position takes {model.hidden_size} float32 numbers"
            raise request.invalid("prompt", problem)
        for name in ("prompt_logprobs_from", "session_id"):
            if getattr(options, name) not in (None, ""):
                raise request.invalid(name, "needs a prompt of tokens, and not of embeddings")


def check_allowed(request: Request, model: ModelInfo, settings: TokenizerSettings) -> None:
    """Refuse options that this model or server does not support, or that need another option."""
    options = request.options
    if not (model.checkpoint.generates or isinstance(request.prompt, Pooled)):
        raise request.invalid("model", f"{model.name!r} does not generate; it embeds or reranks")
    if options.hidden_states_from is not None and not settings.hidden_states:
        raise request.invalid("hidden_states_from", "needs a server with --hidden-states")
    for name in ("stop", "logprob_text", options.constraint):
        if name and (getattr(options, name) or name == options.constraint):
            check_tokenizer(model, request.name(name))
    check_session_options(request)
    if options.session_id and options.continue_final_message:
        raise request.invalid("continue_final_message", "cannot go with session_id")


def check_options(request: Request, model: ModelInfo) -> None:
    """Check all but the sampling options and what depends on the prompt's length."""
    options = request.options
    for name, least, most in (
        ("max_tokens", 0, 2**31 - 1),
        ("min_tokens", 0, 2**31 - 1),
        ("priority", -limits.PRIORITY, limits.PRIORITY),
        ("data_parallel_rank", 0, 2**31 - 1),
    ):
        value = getattr(options, name)
        if value is not None and not least <= value <= most:
            raise request.invalid(name, f"must be from {least} to {most}, not {brief(value)}")
    for name, size, most, unit in (
        ("stop", len(options.stop_strings), limits.STOP_STRINGS, "strings"),
        ("stop_token_ids", len(options.stop_token_ids), limits.STOP_TOKENS, "ids"),
        ("cache_salt", len(options.cache_salt), limits.CACHE_SALT_CHARACTERS, "characters"),
    ):
        if size > most:
            raise request.invalid(name, f"has {size} {unit}; the limit is {most}")
    for stop in options.stop_strings:
        if not 1 <= len(stop) <= limits.STOP_STRING_CHARACTERS:
            most = limits.STOP_STRING_CHARACTERS
            raise request.invalid("stop", f"strings must have from 1 to {most} characters, not {len(stop)}")
    check_token_ids(options.stop_token_ids, model.vocab_size, request.name("stop_token_ids"))


def check_known_length(request: Request, max_length: int) -> None:
    """Check the lengths that are known before the prompt is tokenized."""
    prompt = request.prompt
    if not prompt:
        raise request.invalid("prompt", "must not be empty")
    if isinstance(prompt, list):
        tokens_to_generate(request, len(prompt), max_length)
    for name in _lengths_that_must_fit(request):
        # No shorter prompt would help, so this is no `ContextLengthExceeded`.
        if (wanted := getattr(request.options, name) or 0) >= max_length:
            raise request.invalid(
                name, f"is {wanted}, but at most {max_length - 1} fit: the limit is {max_length}"
            )


def tokens_to_generate(request: Request, prompt_tokens: int, max_length: int) -> int:
    options, space = request.options, max_length - prompt_tokens
    if prompt_tokens == 0:
        raise request.invalid("prompt", "must not be empty")
    if space < 1:
        problem = f"has {prompt_tokens} tokens; the limit is {max_length}, with at least 1 to generate"
        raise ContextLengthExceeded.of(request.name("prompt"), problem, max_length, prompt_tokens + 1)
    for name in _lengths_that_must_fit(request):
        if (wanted := getattr(options, name) or 0) > space:
            problem = (
                f"is {wanted}, but at most {space} fit: the prompt has {prompt_tokens} tokens "
                f"and the limit is {max_length}"
            )
            raise ContextLengthExceeded.of(request.name(name), problem, max_length, prompt_tokens + wanted)
    if options.max_tokens is not None and options.min_tokens > options.max_tokens:
        raise request.invalid(
            "min_tokens",
            f"is {options.min_tokens}, above {request.name('max_tokens')} ({options.max_tokens})",
        )
    return space if options.max_tokens is None else min(options.max_tokens, space)


def _lengths_that_must_fit(request: Request) -> tuple[str, ...]:
    return ("min_tokens",) if request.clamps_max_tokens else ("max_tokens", "min_tokens")
