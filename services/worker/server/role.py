"""A worker's role. It only guides placement, so it changes at once, and whatever runs finishes where it is."""

import logging

from grpc import StatusCode

from kvbaton.cluster.roles import ROLES, pair_of, role_name
from kvbaton.config.settings import WorkerSettings
from kvbaton.errors import RequestError
from kvbaton.v1.worker_pb2 import SetRoleRequest

from .. import metrics
from .heartbeat import Heartbeat

log = logging.getLogger(__name__)


class RoleControl:
    """Keeps the role fields of the worker's `Member`. A restart brings back the role that it was deployed with."""

    def __init__(self, settings: WorkerSettings, heartbeat: Heartbeat) -> None:
        self._heartbeat, member = heartbeat, heartbeat.member
        reasons = {
            "it has pipeline stages": settings.pp > 1,
            "it is one of a pair": bool(pair_of(member.peer)),
            "it shares its GPU with a prefill worker": settings.beside_prefill,
        }
        self._bound_because = next((reason for reason, holds in reasons.items() if holds), "")
        member.deployed_role, member.fixed_role = member.role, bool(self._bound_because)
        self._show()

    def change(self, request: SetRoleRequest) -> None:
        member = self._heartbeat.member
        role = request.role or member.deployed_role
        if request.incarnation and request.incarnation != member.peer.incarnation:
            raise RequestError(StatusCode.NOT_FOUND, "it has restarted")
        if role != member.role:
            if self._bound_because or (member.fixed_role and not request.by_operator):
                reason = self._bound_because or "an operator has set it"
                raise RequestError(StatusCode.FAILED_PRECONDITION, f"its role is fixed, since {reason}")
            log.info("its role changes from %s to %s", role_name(member.role), role_name(role))
        member.role = role
        if request.by_operator:
            member.fixed_role = bool(request.role or self._bound_because)
        self._show()

    def _show(self) -> None:
        for name, role in ROLES.items():
            metrics.ROLE.labels(name).set(role == self._heartbeat.member.role)
        self._heartbeat.changed.set()
