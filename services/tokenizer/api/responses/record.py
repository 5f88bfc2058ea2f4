"""What the two kinds of record that hold responses share: their keys, their format's version, and retries."""

import asyncio
import hashlib
import random
from collections.abc import AsyncIterator
from typing import TypeVar

import grpc
import msgspec

from kvbaton.errors import RequestError

from ...protocol.tenant import Tenant

T = TypeVar("T")
FORMAT = 1
_WRITE_ATTEMPTS = 20


class Versioned(msgspec.Struct, kw_only=True):
    """The field of a record that is read first, and says what the others hold."""

    format: int = FORMAT


def key_of(tenant: Tenant, kind: str, secret_id: str) -> str:
    """Hashed, so that a key in a log or a listing is not enough to read a response through the API."""
    return tenant.record_key(f"{kind}:{hashlib.sha256(secret_id.encode()).hexdigest()}")


def decode_versioned(data: bytes, kind: type[T]) -> T:
    if (found := msgspec.json.decode(data, type=Versioned).format) != FORMAT:
        message = (
            f"the response is stored in format {found}, and this version of kvbaton reads format {FORMAT}"
        )
        raise RequestError(grpc.StatusCode.FAILED_PRECONDITION, message)
    return msgspec.json.decode(data, type=kind)


async def attempts() -> AsyncIterator[None]:
    """Loop over this to read, change and write a record that others may be changing. It raises when it runs out."""
    for attempt in range(_WRITE_ATTEMPTS):
        yield
        await asyncio.sleep(random.uniform(0, min(0.005 * 2**attempt, 0.2)))
    message = "the response is being changed by too many requests at once; try again"
    raise RequestError(grpc.StatusCode.UNAVAILABLE, message, retry_after=1)
