"""Tells workers the roles that the policy wants for them."""

import logging

import grpc
from prometheus_client import Counter

from kvbaton.cluster.roles import role_name
from kvbaton.rpc.server import Mesh
from kvbaton.v1.mesh_pb2 import Member, Role
from kvbaton.v1.worker_pb2 import SetRoleRequest
from kvbaton.v1.worker_pb2_grpc import WorkerStub

log = logging.getLogger(__name__)
CALL_SECONDS = 2.0
CHANGES = Counter("kvbaton_role_changes", "Workers that this scheduler has given another role", ["role"])


async def ask_for_role(mesh: Mesh, member: Member, role: Role) -> None:
    """If the call fails, the policy asks again."""
    request = SetRoleRequest(incarnation=member.peer.incarnation, role=role)
    async with mesh.channel(member.peer.address) as channel:
        try:
            await WorkerStub(channel).SetRole(request, metadata=mesh.metadata, timeout=CALL_SECONDS)
        except grpc.aio.AioRpcError as error:
            log.warning("%s keeps its role: %s", member.peer.id, error.details())
        else:
            log.info("%s changes from %s to %s", member.peer.id, role_name(member.role), role_name(role))
            CHANGES.labels(role_name(role)).inc()
