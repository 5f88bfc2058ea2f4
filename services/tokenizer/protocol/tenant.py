"""Whose call it is: what it may use, and the names under which its things are kept apart from others'."""

import hashlib
from dataclasses import dataclass

from . import limits

DEFAULT = "default"  # owns `--api-key`, and all that was stored before there were tenants
_MARK = "tenant:"


@dataclass(frozen=True, slots=True)
class Tenant:
    """The holder of some API keys. A limit of None is no limit."""

    name: str
    weight: float = 1.0
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    max_concurrency: int | None = None
    highest_priority: int = 0
    cache_group: str | None = None

    def record_key(self, key: str) -> str:
        """The metadata store gives each such folder a quota of its own."""
        return key if self.name in ("", DEFAULT) else f"{self.name}/{key}"

    def request_key(self, request_id: str) -> str:
        return _scoped(self.name, request_id)

    def cache_salt(self, salt: str) -> str:
        return _scoped(self.cache_group or self.name, salt)

    def weight_at(self, priority: int) -> float:
        return self.weight * (1 + max(0, priority))


EVERYONE = Tenant("", highest_priority=limits.PRIORITY)  # makes all calls when there is no `--api-keys`


def _scoped(owner: str, text: str) -> str:
    """No text of one owner gives the result of another's, since only a hash can begin with the mark."""
    if owner in ("", DEFAULT) and not text.startswith(_MARK):
        return text
    return _MARK + hashlib.sha256(repr((owner or DEFAULT, text)).encode()).hexdigest()
