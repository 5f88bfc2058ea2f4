"""What a request holds that the server ignores. The caller reads it in a header, and the operator in a metric."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from urllib.parse import quote

from ... import metrics

HEADER = "X-Ignored-Fields"
NAMES = 16  # with the length below, the header fits any proxy's buffer
NAME_CHARACTERS = 96
_INDEX = re.compile(r"\[\d+\]")
_names: ContextVar[dict[str, None]] = ContextVar("ignored")  # of the request being served, in order


def ignore(name: str) -> None:
    """Report a part of the request that has no effect. Items of one array share a name, as in `messages[].x`."""
    names = _names.get({})
    if len(names) <= NAMES:
        shared = _INDEX.sub("[]", name[: 4 * NAME_CHARACTERS])
        names[quote(shared, safe="[]=", errors="replace")[:NAME_CHARACTERS] or '""'] = None


def header() -> dict[str, str]:
    """The response header for what has been ignored so far."""
    names = list(_names.get({}))
    return {HEADER: ", ".join(names[:NAMES] + ["..."] * (len(names) > NAMES))} if names else {}


@contextmanager
def collecting(route: str) -> Iterator[None]:
    """Serve one request inside this block. Names are the caller's text, so they never become labels."""
    token = _names.set(names := dict[str, None]())
    try:
        yield
    finally:
        _names.reset(token)
        if names:
            metrics.IGNORED_FIELDS.labels(route).inc(len(names))
