"""Takes the workers' Deployments to zero pods and back to one.

An HPA does that itself only with the feature gate HPAScaleToZero, which is off before Kubernetes 1.37. It leaves a
Deployment at zero alone, and takes over again from one.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Any

from kubernetes.aio import client

from kvbaton.config.settings import ScalerSettings
from kvbaton.kube import api

log = logging.getLogger(__name__)
ROUND_SECONDS = 1.5


class Idleness:
    """Decides when workers are wanted. Plain policy."""

    def __init__(self, idle_seconds: float, startup_seconds: float, now: float) -> None:
        self._idle_seconds = idle_seconds
        self._startup_seconds = startup_seconds
        self._since = now
        self._starting = True  # so that a worker loads to the end, though the client that woke it has left

    def wanted(self, now: float, *, active: bool | None, has_pods: bool, serving: bool) -> bool:
        """`active` is None while requests cannot be counted. Then nothing changes."""
        if active is not False or not has_pods or (self._starting and serving):
            self._since, self._starting = now, not serving
        patience = self._idle_seconds + self._starting * self._startup_seconds
        return bool(active) or (has_pods and now - self._since < patience)


class Zero:
    """Applies what `Idleness` decides, through the `scale` subresource of Deployments, or of statefulset/NAME."""

    def __init__(self, connection: client.ApiClient, namespace: str, settings: ScalerSettings) -> None:
        self._apps = client.AppsV1Api(connection)
        self._where: dict[str, Any] = {"namespace": namespace, "_request_timeout": api.CALL_SECONDS}
        self._names = settings.deployments.split(",") if settings.deployments else []
        self._idleness = None
        if settings.idle_seconds:
            self._idleness = Idleness(settings.idle_seconds, settings.startup_seconds, time.monotonic())

    async def tend(self, active: Callable[[], bool | None], serving: Callable[[], bool]) -> None:
        """Without --idle-seconds, it only wakes what an earlier release has left at zero, since no HPA would."""
        complaint = None
        while True:
            try:
                await self._round(active(), serving())
                if not self._idleness:
                    return
                complaint = None
            except api.FAILURES as error:
                if complaint != (complaint := api.describe(error)):
                    log.warning("cannot scale the workers to or from zero: %s", complaint)
            await asyncio.sleep(ROUND_SECONDS)

    async def _round(self, active: bool | None, serving: bool) -> None:
        scales = {name: await self._call("read", name) for name in self._names}
        has_pods = any(scale.spec.replicas for scale in scales.values())
        wanted = not self._idleness or self._idleness.wanted(
            time.monotonic(), active=active, has_pods=has_pods, serving=serving
        )
        for name, scale in scales.items():
            if bool(scale.spec.replicas) != wanted:
                log.info("%s goes to %s", name, "one pod" if wanted else "zero pods")
                scale.spec.replicas = int(wanted)  # this fails if an HPA has written since
                await self._call("replace", name, body=scale)

    async def _call(self, verb: str, name: str, **arguments: Any) -> Any:
        kind = "stateful_set" if name.startswith("statefulset/") else "deployment"
        method = getattr(self._apps, f"{verb}_namespaced_{kind}_scale")
        return await method(name.rpartition("/")[2], **arguments, **self._where)
