"""Takes a rollout past pods that wait for a GPU.

A Deployment counts those as unavailable, and then stops no old pod, so no GPU ever comes free. When nothing else
moves, its `maxUnavailable` is raised for one round, by just enough to stop one old pod.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from kubernetes.aio import client

from kvbaton.kube import api

log = logging.getLogger(__name__)
RELEASE_LABEL = "kvbaton/workers-of"  # on worker pods, and on their Deployments if those have no spare GPU
MANAGER = "kvbaton-scaler"
ROUND_SECONDS = 5.0
USUAL = 1  # the chart's maxUnavailable


class Role(NamedTuple):
    """A Deployment. Each pod that has not ended is ready, waiting or changing."""

    name: str
    wanted: int
    rolling: bool
    ready: int
    waiting: int = 0  # they fit on no node
    changing: int = 0  # starting or stopping


class Pace:
    """Decides how many pods of each role may be unavailable. Plain policy."""

    def __init__(self) -> None:
        self._workers = 0

    def max_unavailable(self, roles: Sequence[Role]) -> dict[str, int]:
        """The `maxUnavailable` of each role, for this round."""
        ready = sum(role.ready for role in roles)
        # Every GPU that was given up must be at work again, or pods that can never run would cost all the old ones.
        self._workers = max(ready, self._workers) if any(role.rolling for role in roles) else ready
        still = ready == self._workers and not any(role.changing for role in roles)
        return {
            role.name: max(USUAL, role.wanted - role.ready + 1)
            if still and role.rolling and role.waiting
            else USUAL
            for role in roles
        }


def summarise(deployment: dict[str, Any], pods: Iterable[dict[str, Any]]) -> Role:
    states = [_state(pod) for pod in pods if pod["status"].get("phase") not in ("Succeeded", "Failed")]
    counts = map(states.count, ("ready", "waiting", "changing"))
    return Role(deployment["metadata"]["name"], deployment["spec"]["replicas"], _rolling(deployment), *counts)


def _rolling(deployment: dict[str, Any]) -> bool:
    return deployment["status"].get("updatedReplicas", 0) < deployment["status"].get("replicas", 0)


def _state(pod: dict[str, Any]) -> str:
    conditions = {each["type"]: each["status"] for each in pod["status"].get("conditions", ())}
    if pod["metadata"].get("deletionTimestamp"):
        return "changing"
    if conditions.get("PodScheduled") == "False":
        return "waiting"
    return "ready" if conditions.get("Ready") == "True" else "changing"


class Rollouts:
    """Watches the release's Deployments, and applies what `Pace` decides."""

    def __init__(self, connection: client.ApiClient, namespace: str, release: str) -> None:
        self._apps, self._core = client.AppsV1Api(connection), client.CoreV1Api(connection)
        self._where: dict[str, Any] = {"namespace": namespace, "_request_timeout": api.CALL_SECONDS}
        self._selector = f"{RELEASE_LABEL}={release}"
        self._pace = Pace()

    async def tend(self) -> None:
        complaint = None
        while True:
            try:
                await self._round()
                complaint = None
            except api.FAILURES as error:
                if complaint != (complaint := api.describe(error)):
                    log.warning("cannot follow the workers' rollouts: %s", complaint)
            await asyncio.sleep(ROUND_SECONDS)

    async def _round(self) -> None:
        deployments = await self._list(self._apps.list_namespaced_deployment)
        if any(map(_rolling, deployments)):
            pods = defaultdict(list)
            for pod in await self._list(self._core.list_namespaced_pod):
                pods[_component(pod)].append(pod)
            roles = [summarise(each, pods[_component(each)]) for each in deployments]
        else:  # a large fleet's pods are not listed for nothing
            roles = [
                summarise(each, [])._replace(ready=each["status"].get("readyReplicas", 0))
                for each in deployments
            ]
        for deployment, limit in zip(deployments, self._pace.max_unavailable(roles).values(), strict=True):
            await self._allow(deployment, limit)

    async def _list(self, call: Any) -> list[dict[str, Any]]:
        listed = await call(label_selector=self._selector, **self._where)
        return self._apps.api_client.sanitize_for_serialization(listed.items)

    async def _allow(self, deployment: dict[str, Any], limit: int) -> None:
        if deployment["spec"]["strategy"].get("rollingUpdate", {}).get("maxUnavailable") != limit:
            if limit != USUAL:
                log.info(
                    "%s has pods that wait for room; an old one makes way", deployment["metadata"]["name"]
                )
            deployment = await self._patch(
                deployment,
                {"op": "test", "path": "/metadata/generation", "value": deployment["metadata"]["generation"]},
                {
                    "op": "replace",
                    "path": "/spec/strategy/rollingUpdate/maxUnavailable",
                    "value": limit,
                },
            )
        # Helm 4 refuses to change a field that another manager owns, which would block a rollback.
        managers = [each.get("manager") for each in deployment["metadata"].get("managedFields", ())]
        if MANAGER in managers:
            path = f"/metadata/managedFields/{managers.index(MANAGER)}"
            await self._patch(
                deployment,
                {"op": "test", "path": f"{path}/manager", "value": MANAGER},
                {"op": "remove", "path": path},
            )

    async def _patch(self, deployment: dict[str, Any], *steps: dict[str, Any]) -> dict[str, Any]:
        patched = await self._apps.patch_namespaced_deployment(
            deployment["metadata"]["name"], body=list(steps), field_manager=MANAGER, **self._where
        )
        return self._apps.api_client.sanitize_for_serialization(patched)


def _component(resource: dict[str, Any]) -> str:
    return resource["metadata"]["labels"].get(api.COMPONENT_LABEL, "")
