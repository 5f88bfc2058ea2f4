"""Writes each worker pod's deletion cost, so that a scale-down takes the one with the least to move."""

import asyncio
import logging
from collections.abc import Callable
from http import HTTPStatus

from kubernetes.aio import client

from kvbaton.kube import api

log = logging.getLogger(__name__)
ANNOTATION = "controller.kubernetes.io/pod-deletion-cost"
ROUND_SECONDS = 5.0
PAUSE_SECONDS = 0.1  # after each write, which spares the API server under a large fleet


async def keep_costs(pods: client.CoreV1Api, namespace: str, measure: Callable[[], dict[str, int]]) -> None:
    written: dict[str, int] = {}
    while True:
        await asyncio.sleep(ROUND_SECONDS)
        costs = measure()
        written = {pod: cost for pod, cost in written.items() if costs.get(pod) == cost}
        for pod in costs.keys() - written:
            patch = {"metadata": {"annotations": {ANNOTATION: str(costs[pod])}}}
            try:
                await pods.patch_namespaced_pod(pod, namespace, patch, _request_timeout=api.CALL_SECONDS)
            except api.FAILURES as error:
                if getattr(error, "status", None) != HTTPStatus.NOT_FOUND:
                    log.warning("cannot set the deletion cost of %r: %s", pod, api.describe(error))
                    break
            written[pod] = costs[pod]
            await asyncio.sleep(PAUSE_SECONDS)
