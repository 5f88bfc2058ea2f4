"""JSON pointers, with which a schema's `$ref` names another part of that schema."""

from typing import Any
from urllib.parse import unquote

NOWHERE = (LookupError, TypeError, ValueError)


def follow(root: Any, pointer: str) -> Any:
    """Raises one of NOWHERE if nothing is there."""
    for step in pointer.split("/")[1:]:
        root = root[int(step) if isinstance(root, list) else step.replace("~1", "/").replace("~0", "~")]
    return root


def resolve(reference: str, root: dict[str, Any]) -> Any:
    """What a `$ref` points to, or None."""
    try:
        return follow(root, unquote(reference))
    except NOWHERE:
        return None
