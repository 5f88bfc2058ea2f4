"""Reads `--api-keys`. Its errors go to the log, so none quotes a key."""

import hashlib
import re
from typing import Annotated, Any

import msgspec
import yaml

from ..protocol import limits
from ..protocol.tenant import DEFAULT, Tenant

Keys = dict[bytes, Tenant]  # by `digest_of` the key
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.@-]{0,62}")
_NULLS = "", "~", "null", "none"  # as a template writes a value that it lacks
_Limit = Annotated[int, msgspec.Meta(ge=1, le=10**15)] | None


class _Entry(msgspec.Struct, forbid_unknown_fields=True):
    keys: list[str] | str = []
    weight: Annotated[float, msgspec.Meta(ge=0.001, le=1000)] = 1.0
    requests_per_minute: _Limit = None
    tokens_per_minute: _Limit = None
    max_concurrency: _Limit = None
    highest_priority: Annotated[int, msgspec.Meta(ge=-limits.PRIORITY, le=limits.PRIORITY)] = 0
    cache_group: str | None = None


class _Loader(yaml.CBaseLoader):
    """Leaves every value a string, so that a key like 0123 or a tenant called `no` stays what it is."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            raise ValueError(f"a name comes twice in the map at line {node.start_mark.line + 1}")
        merged = mapping.pop("<<", [])
        for other in merged if isinstance(merged, list) else [merged]:
            if not isinstance(other, dict):
                raise ValueError(f"<< must name maps, in the map at line {node.start_mark.line + 1}")
            mapping = other | mapping
        return mapping


def digest_of(key: str) -> bytes:
    """Keys are looked up by this, so that the time of a lookup says nothing of them."""
    return hashlib.sha256(key.encode(errors="replace")).digest()


def is_key(text: str) -> bool:
    return bool(text) and text.isascii() and text.isprintable()


def parse_keys(data: bytes, default_key: str | None, admin_key: str | None) -> Keys:
    """`default_key` is one more key of the default tenant. Raises ValueError."""
    entries, keys = _entries(data), Keys()
    if default_key:
        entries.setdefault(DEFAULT, {})
    for name, fields in entries.items():
        if not _NAME.fullmatch(name):
            raise ValueError("a tenant's name must be up to 63 letters, digits and _.@-")
        try:
            given = _tidied(fields)
            entry = msgspec.structs.asdict(msgspec.convert(given, _Entry, strict=False))
        except msgspec.ValidationError as error:
            raise ValueError(f"tenant {name}: {error}") from None
        listed = entry.pop("keys")
        listed = [key.strip() for key in ([listed] if isinstance(listed, str) else listed)]
        if problem := next(filter(None, (_problem_of(key, admin_key) for key in listed)), None):
            raise ValueError(f"tenant {name}: a key {problem}")
        tenant = Tenant(name, **entry)
        for key in [*listed, default_key] if default_key and name == DEFAULT else listed:
            if (owner := keys.setdefault(digest_of(key), tenant)) is not tenant:
                raise ValueError(f"tenants {owner.name} and {name} have the same key")
    return keys


def _problem_of(key: str, admin_key: str | None) -> str | None:
    if key.lower() in _NULLS:
        return "is empty or null"
    if not is_key(key) or " " in key or "," in key:
        return "must be printable ASCII, with no space or comma; write several as [KEY, KEY]"
    return "is the same as --admin-key" if key == admin_key else None


def _entries(data: bytes) -> dict[str, Any]:
    try:
        document = yaml.load(data, _Loader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        raise ValueError("it is not valid YAML" + (f" at line {mark.line + 1}" if mark else "")) from None
    if not (isinstance(document, dict) and isinstance(document.get("tenants"), dict)):
        raise ValueError("it must have a map called `tenants`, as in `tenants: {team-a: {keys: [KEY]}}`")
    if any(name != "tenants" and not name.startswith("x-") for name in document):
        raise ValueError(
            "all must be indented under `tenants`, but for names that begin with x- and hold anchors"
        )
    return document["tenants"]


def _tidied(fields: Any) -> Any:
    """Without the values that are left blank, and with numbers like 2_000_000 made plain."""
    if not isinstance(fields, dict):
        return fields or {}
    return {
        name: value.replace("_", "") if name.endswith("_per_minute") and isinstance(value, str) else value
        for name, value in fields.items()
        if str(value).lower() not in _NULLS
    }
