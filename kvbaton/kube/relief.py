"""A worker pod's preStop hook: the last worker of a model keeps serving until a replacement is ready.

With no spare GPU, an upgrade stops old workers before it can start new ones, and each Deployment rolls on its
own. This keeps one old worker for as long as old tokenizers need it, while a new one loads on another's GPU.
"""

import argparse
import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from enum import Enum
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple

from kubernetes.aio import client

from . import api

MODEL_LABEL = "kvbaton/model"
POLL_SECONDS = 2.0
# Longer than it takes for a draining pod to show as not ready, or for a freed GPU to be given to a pod.
PATIENCE_SECONDS = 15.0


class Pod(NamedTuple):
    """What the hook knows about one pod of the release."""

    name: str
    component: str
    model: str
    ready: bool
    leaving: bool

    @property
    def rank(self) -> tuple[bool, str]:
        """Of workers that all leave, the highest stays. A prefill worker has the smaller pool."""
        return self.component != "prefill", self.name


class Verdict(Enum):
    """Whether a worker may leave now."""

    GO = "go"
    GO_IF_IT_LASTS = "go if it lasts"
    STAY = "stay"


def judge(name: str, pods: list[Pod]) -> Verdict:
    """`pods` are the release's tokenizers and workers that have a node and have not ended."""
    me = next((pod for pod in pods if pod.name == name), None)
    if me is None or not (me.leaving and me.ready):  # a failed probe runs this hook too
        return Verdict.GO
    workers = [pod for pod in pods if pod.component != "tokenizer" and pod is not me]
    peers = [pod for pod in workers if pod.model == me.model and pod.ready]
    needed = any(pod.component == "tokenizer" and pod.model == me.model for pod in pods)
    if not needed or any(not pod.leaving for pod in peers):
        return Verdict.GO
    # With no other worker on any node, the replacement is waiting for our own GPU.
    if not workers or any(pod.rank > me.rank for pod in peers):
        return Verdict.GO_IF_IT_LASTS
    return Verdict.STAY


async def await_relief(name: str, list_pods: Callable[[], Awaitable[list[Pod]]]) -> None:
    last_needed, said = time.monotonic(), False
    while time.monotonic() - last_needed < PATIENCE_SECONDS:
        try:
            verdict = judge(name, await list_pods())
        except api.FAILURES as error:
            uninstalled = getattr(error, "status", None) in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
            verdict = Verdict.GO if uninstalled else Verdict.GO_IF_IT_LASTS
        if verdict is Verdict.GO:
            return
        if verdict is Verdict.STAY:
            last_needed = time.monotonic()
            if not said:
                said = True
                _say(f"{name} is the last worker of its model, and serves until it is relieved")
        await asyncio.sleep(POLL_SECONDS)


def _say(line: str) -> None:
    with suppress(OSError):  # a hook's own output goes nowhere, so write to the container's log
        Path("/proc/1/fd/2").write_text(line + "\n")


def _summary(pod: client.V1Pod) -> Pod | None:
    metadata, status = pod.metadata, pod.status
    if not (metadata and status and pod.spec and pod.spec.node_name) or status.phase in (
        "Succeeded",
        "Failed",
    ):
        return None
    labels = metadata.labels or {}
    return Pod(
        name=metadata.name or "",
        component=labels.get(api.COMPONENT_LABEL, ""),
        model=labels.get(MODEL_LABEL, ""),
        ready=any(each.type == "Ready" and each.status == "True" for each in status.conditions or ()),
        leaving=metadata.deletion_timestamp is not None,
    )


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pod")
    parser.add_argument("selector", help="labels of the release's pods")
    parser.add_argument("seconds", type=float, help="the longest stay")
    args = parser.parse_args()
    configuration, namespace = api.in_cluster("waiting for relief")
    async with client.ApiClient(configuration) as connection:

        async def list_pods() -> list[Pod]:
            listed = await client.CoreV1Api(connection).list_namespaced_pod(
                namespace, label_selector=f"{args.selector},{MODEL_LABEL}", _request_timeout=api.CALL_SECONDS
            )
            return [summary for pod in listed.items if (summary := _summary(pod))]

        try:
            await asyncio.wait_for(await_relief(args.pod, list_pods), args.seconds)
        except TimeoutError:
            _say(f"{args.pod} was not relieved in {args.seconds:g} s, and leaves")


if __name__ == "__main__":
    asyncio.run(main())
