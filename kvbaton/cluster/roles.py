"""The names of workers' roles, and of their pairs."""

from kvbaton.v1.mesh_pb2 import ROLE_DECODE, ROLE_PREFILL, ROLE_UNIFIED, Peer, Role

ROLES = {"prefill": ROLE_PREFILL, "decode": ROLE_DECODE, "unified": ROLE_UNIFIED}


def role_name(role: Role) -> str:
    return Role.Name(role).removeprefix("ROLE_").lower()


def pair_of(peer: Peer) -> str:
    """`kvbaton pair` names its workers NAME/role. Empty for any other worker."""
    return peer.id.rpartition("/")[0]
