"""A fingerprint is all that must be equal for two workers to exchange pages."""

import hashlib
import json
from collections.abc import Mapping


def fingerprint_id(fingerprint: Mapping[str, str]) -> str:
    return hashlib.sha256(json.dumps(sorted(fingerprint.items())).encode()).hexdigest()[:16]


def differences(left: Mapping[str, str], right: Mapping[str, str]) -> str:
    """Each field that differs, with both values; empty if none does."""
    names = sorted(name for name in {*left, *right} if left.get(name) != right.get(name))
    return ", ".join(f"{name} is {left.get(name)} and {right.get(name)}" for name in names)
