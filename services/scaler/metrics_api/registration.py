"""Makes the metrics APIService for a release whose chart was rendered with no cluster to ask.

A cluster has one such object. Applied from a rendered chart, it would be taken from whoever has it. So that chart
hands it to the scaler as a file beside the certificates, and the scaler makes it only while it is nobody else's.
"""

import asyncio
import base64
import json
import logging
from http import HTTPStatus
from pathlib import Path
from typing import Any

from kubernetes.aio import client

from kvbaton.kube import api

log = logging.getLogger(__name__)
MANIFEST = "apiservice.json"
ROUND_SECONDS = 10.0


async def keep_registered(connection: client.ApiClient, certs: Path) -> None:
    reported = None
    while True:
        try:
            problem = await register(connection, certs) if (certs / MANIFEST).is_file() else None
        except api.FAILURES as error:
            problem = f"cannot register the metrics API: {api.describe(error)}"
        if problem and problem != reported:
            log.error("the autoscalers get no metrics: %s", problem)
        reported = problem
        await asyncio.sleep(ROUND_SECONDS)


async def register(connection: client.ApiClient, certs: Path) -> str | None:
    """Returns why not, if the APIService is another's."""
    wanted, services = await _wanted(connection, certs), client.ApiregistrationV1Api(connection)
    name, spec = wanted["metadata"]["name"], wanted["spec"]
    try:
        found = connection.sanitize_for_serialization(
            await services.read_api_service(name, _request_timeout=api.CALL_SECONDS)
        )
    except client.ApiException as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
        found = None
    if found:
        if (provider := _provider(found)) != _provider(wanted):
            return (
                f"a cluster can have only one APIService {name}, and the Service {provider} provides it here. "
                "Set autoscaling.mode to adapter, keda or none."
            )
        owners = found["metadata"].get("ownerReferences")
        if spec.items() <= found["spec"].items() and owners == wanted["metadata"]["ownerReferences"]:
            return None
        wanted["metadata"]["resourceVersion"] = found["metadata"]["resourceVersion"]
    # If another has taken it since it was read, the version or the lack of force makes this a conflict.
    await services.patch_api_service(
        name,
        wanted,
        field_manager="kvbaton-scaler",
        force=bool(found),
        _content_type="application/apply-patch+yaml",
        _request_timeout=api.CALL_SECONDS,
    )
    log.info("registered the APIService %s", name)
    return None


async def _wanted(connection: client.ApiClient, certs: Path) -> dict[str, Any]:
    """Its owner is the release's ClusterRole, so that Kubernetes deletes it with the release."""
    manifest = json.loads((certs / MANIFEST).read_text())
    manifest["spec"]["caBundle"] = base64.b64encode((certs / "ca.crt").read_bytes()).decode()
    (owner,) = manifest["metadata"]["ownerReferences"]
    roles = client.RbacAuthorizationV1Api(connection)
    role = await roles.read_cluster_role(owner["name"], _request_timeout=api.CALL_SECONDS)
    owner["uid"] = connection.sanitize_for_serialization(role)["metadata"]["uid"]
    return manifest


def _provider(manifest: dict[str, Any]) -> str:
    service = manifest["spec"].get("service") or {}
    return f"{service.get('namespace')}/{service.get('name')}"
