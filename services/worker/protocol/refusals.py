"""The errors with which tensor code refuses a request or an admin call, so that it need not name gRPC status codes."""

from grpc import StatusCode

from kvbaton.errors import RequestError


def invalid(message: str, field: str | None = None) -> RequestError:
    return RequestError(StatusCode.INVALID_ARGUMENT, message, field=field)


def failed_precondition(message: str, field: str | None = None) -> RequestError:
    return RequestError(StatusCode.FAILED_PRECONDITION, message, field=field)


def out_of_memory(message: str) -> RequestError:
    return RequestError(StatusCode.RESOURCE_EXHAUSTED, message)


def aborted(message: str, field: str) -> RequestError:
    return RequestError(StatusCode.ABORTED, message, field=field)


def unknown_weight(name: str) -> RequestError:
    return RequestError(StatusCode.NOT_FOUND, f"the model has no weight {name!r}", field="name")
