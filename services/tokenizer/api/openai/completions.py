"""/v1/completions."""

import base64
from contextlib import suppress
from typing import Any

import msgspec

from ...inputs import validation
from ...model_info import ModelInfo
from ...outputs.delta import Delta, SequenceState
from ...protocol.request import Embeddings, invalid
from ...protocol.resume import CallIdentity
from ..http import json_body
from .generation import UNSUPPORTED, GenerationBody, OpenAIGeneration
from .logprobs import CompletionLogprobs

_OnePrompt = str | list[int]


class CompletionBody(GenerationBody, kw_only=True):
    """A request in the form of OpenAI's completions."""

    prompt: str | list[int | str | list[int]] | None = None
    prompt_embeddings: str | None = None  # in base64
    echo: bool = False


class Completion(OpenAIGeneration):
    """One call to /v1/completions, which may have a batch of prompts."""

    response_object = chunk_object = "text_completion"

    def __init__(self, model: ModelInfo, data: bytes, request_id: str, identity: CallIdentity) -> None:
        body = json_body.convert(json_body.parse(data), CompletionBody, UNSUPPORTED)
        if isinstance(body.logprobs, bool):
            body.logprobs = 0 if body.logprobs else None
        if body.prompt_logprobs_from is not None and not body.echo:
            raise invalid("prompt_logprobs_from", "needs echo to be true")
        if body.echo and body.logprobs is not None:
            body.prompt_logprobs_from = body.prompt_logprobs_from or 0
        super().__init__(
            model, body, _prompts_of(body), request_id, identity, field_names={}, repeats_prompt=body.echo
        )
        self._echo = body.echo
        self._vocabulary = model.vocabulary
        self._logprobs: dict[SequenceState, CompletionLogprobs] = {}

    def content(self, delta: Delta, *, first: bool) -> dict[str, Any]:
        sequence, logprobs = delta.sequence, None
        echo = self._prompt_text(sequence) if self._echo and first else None
        if sequence.formatter:
            if sequence not in self._logprobs:
                self._logprobs[sequence] = CompletionLogprobs(sequence.formatter)
            logprobs = self._logprobs[sequence].of(delta, echo)
        return {"text": echo + delta.text if echo else delta.text, "logprobs": logprobs}

    def _prompt_text(self, sequence: SequenceState) -> str:
        if isinstance(sequence.request.prompt, str) and not sequence.history_tokens:
            return sequence.request.prompt
        return self._vocabulary.decode(sequence.prompt, skip_special_tokens=False)


def prompts_in(value: Any, name: str) -> dict[str, str | list[int]]:
    """One prompt or a batch, keyed by the name of their field."""
    with suppress(msgspec.ValidationError):
        return {name: msgspec.convert(value, _OnePrompt)}
    validation.check_batch_size(len(value), name)
    if any(type(item) is int for item in value):
        raise invalid(name, "must be a string, a list of token ids, or a list of either")
    return {f"{name}[{index}]": item for index, item in enumerate(value)}


def _prompts_of(body: CompletionBody) -> dict[str, Any]:
    if body.prompt_embeddings is None:
        if body.prompt is None:
            raise invalid("prompt", "is required")
        return prompts_in(body.prompt, "prompt")
    if body.prompt or body.echo:
        raise invalid("prompt_embeddings", f"cannot go with {'prompt' if body.prompt else 'echo'}")
    try:
        return {"prompt_embeddings": Embeddings(base64.b64decode(body.prompt_embeddings, validate=True))}
    except ValueError:
        raise invalid("prompt_embeddings", "is not valid base64") from None
