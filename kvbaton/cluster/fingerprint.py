"""A fingerprint is the set of fields in which two workers must agree to exchange KV pages."""

import hashlib
import json
from collections.abc import Mapping

# A weight update changes these two. Workers that agree in all other fields are of one lineage.
UPDATE, VERSION = "weight_update", "weight_version"
FIRST_WEIGHTS = {UPDATE: "", VERSION: "0"}
# Raise it when a worker of the last release could not take our commands or exchange pages with ours.
PROTOCOL = {"protocol": "5"}


def fingerprint_id(fingerprint: Mapping[str, str]) -> str:
    return hashlib.sha256(json.dumps(sorted(fingerprint.items())).encode()).hexdigest()[:16]


def lineage_id(fingerprint: Mapping[str, str]) -> str:
    return fingerprint_id({name: value for name, value in fingerprint.items() if name not in FIRST_WEIGHTS})


def group_id(fingerprint: Mapping[str, str]) -> str:
    """The lineage, a slash and the update."""
    return f"{lineage_id(fingerprint)}/{fingerprint.get(UPDATE, '')}"


def update_number(update: str) -> int:
    return int(update.partition("-")[0] or 0)


def differences(left: Mapping[str, str], right: Mapping[str, str]) -> str:
    """Each field that differs, with both values; empty if none does."""
    names = sorted(name for name in {*left, *right} if left.get(name) != right.get(name))
    return ", ".join(f"{name} is {left.get(name)} and {right.get(name)}" for name in names)
