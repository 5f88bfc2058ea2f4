"""Errors in OpenAI's shape, with the codes that its clients act on."""

from typing import Any

from kvbaton.errors import ContextLengthExceeded, RequestError

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}


def error_fields(error: RequestError, status: int) -> dict[str, Any]:
    """The `message`, `type`, `param` and `code` of an error."""
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    message, code = error.message, error.reason or _CODES.get(status, error.code.name.lower())
    if isinstance(error, ContextLengthExceeded):
        # Some clients, such as LiteLLM, look for these words and not for the code.
        length = "exceeded" if error.limit is None else f"{error.limit} tokens"
        message = f"This model's maximum context length is {length}: {message}"
    elif status == 404 and error.field == "model":
        code = "model_not_found"
    return {"message": message, "type": kind, "param": error.field, "code": code}
