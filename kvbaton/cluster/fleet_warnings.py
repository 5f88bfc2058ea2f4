"""What an operator should know about a fleet, for the scheduler's log and for `kvbaton status`."""

from collections.abc import Iterable

from kvbaton.v1.mesh_pb2 import (
    ROLE_DECODE,
    ROLE_PREFILL,
    ROLE_UNIFIED,
    WORKER_STATE_READY,
    WORKER_STATE_STALE,
    Member,
)

from .fingerprint import differences, fingerprint_id

STALE_HINT = "an update with every weight ends that, and so does `kvbaton update-weights original`"


def fleet_warnings(members: Iterable[Member]) -> list[str]:
    groups: dict[str, list[Member]] = {}
    warnings = []
    for member in sorted(members, key=lambda member: member.peer.id):
        if member.state == WORKER_STATE_STALE:
            warnings.append(
                f"{member.peer.id} lacks the wanted weights; unless a peer has them, {STALE_HINT}"
            )
        if member.state == WORKER_STATE_READY:
            groups.setdefault(fingerprint_id(member.fingerprint), []).append(member)
    firsts = [group[0] for group in groups.values()]
    for other in firsts[1:]:
        different = differences(firsts[0].fingerprint, other.fingerprint)
        warnings.append(f"{firsts[0].peer.id} and {other.peer.id} cannot be paired: {different}")
    for group in groups.values():
        roles, name = {member.role for member in group}, group[0].peer.id
        if roles == {ROLE_PREFILL}:
            warnings.append(f"no decode worker is ready for {name}, so prefill workers do both jobs")
        elif ROLE_DECODE in roles and not roles & {ROLE_PREFILL, ROLE_UNIFIED}:
            warnings.append(f"no prefill worker is ready for {name}, so decode workers do both jobs")
    return warnings
