"""Keeps workers across nodes whole as they scale.

Each node rank of a role has a StatefulSet, and the pods with one ordinal are one worker. The autoscaler sizes the
leaders' set alone, since two autoscalers could settle on different numbers.
"""

import asyncio
import logging
from typing import Any

from kubernetes.aio import client

from kvbaton.kube import api

from .rollouts import RELEASE_LABEL

log = logging.getLogger(__name__)
RANK_LABEL = "kvbaton/node-rank"
ROUND_SECONDS = 3.0


async def keep_whole(connection: client.ApiClient, namespace: str, release: str) -> None:
    complaint = None
    while True:
        try:
            await follow_leaders(connection, namespace, release)
            complaint = None
        except api.FAILURES as error:
            if complaint != (complaint := api.describe(error)):
                log.warning("cannot scale the workers' other nodes: %s", complaint)
        await asyncio.sleep(ROUND_SECONDS)


async def follow_leaders(connection: client.ApiClient, namespace: str, release: str) -> None:
    apps = client.AppsV1Api(connection)
    where: dict[str, Any] = {"namespace": namespace, "_request_timeout": api.CALL_SECONDS}
    listed = await apps.list_namespaced_stateful_set(label_selector=f"{RELEASE_LABEL}={release}", **where)
    sets = [
        (each["metadata"]["name"], each["metadata"]["labels"], each["spec"]["replicas"])
        for each in connection.sanitize_for_serialization(listed.items)
    ]
    workers = {labels[api.COMPONENT_LABEL]: size for _, labels, size in sets if labels[RANK_LABEL] == "0"}
    for name, labels, size in sets:
        if (wanted := workers.get(labels[api.COMPONENT_LABEL], size)) != size:
            log.info("%s goes to %d pods, as its leaders have", name, wanted)
            await apps.patch_namespaced_stateful_set_scale(name, body={"spec": {"replicas": wanted}}, **where)
