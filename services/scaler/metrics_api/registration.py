"""Keeps the cluster's one metrics APIService pointed at a scaler that works.

The releases of a cluster share it, so it is no object of any chart. Each chart hands it to its scaler as a file
beside the certificate. A scaler makes it if it is free, and takes it over from another scaler that is down.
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
SHARED_LABEL = "kvbaton/shared"  # its provider answers for every release
ROUND_SECONDS = 5.0
PATIENCE_ROUNDS = 6  # longer than a new provider takes to show as available


class Registration:
    """One scaler's claim to the APIService."""

    def __init__(self, connection: client.ApiClient, certs: Path) -> None:
        self._connection = connection
        self._services = client.ApiregistrationV1Api(connection)
        self._certs = certs
        self._outage = "", 0  # whose it is, and for how many rounds it has lasted

    async def keep(self) -> None:
        reported = None
        while (self._certs / MANIFEST).is_file():
            try:
                problem = await self.register()
            except api.FAILURES as error:
                problem = f"cannot register the metrics API: {api.describe(error)}"
            if problem and problem != reported:
                log.error("the autoscalers get no metrics: %s", problem)
            reported = problem
            await asyncio.sleep(ROUND_SECONDS)

    async def register(self) -> str | None:
        """Returns why not, if the APIService is not kvbaton's."""
        wanted = await self._wanted()
        name, metadata = wanted["metadata"]["name"], wanted["metadata"]
        if found := await self._read(name):
            shared = SHARED_LABEL in found["metadata"].get("labels", {})
            stays_down = self._stays_down(found)
            if (provider := _provider(found)) == _provider(wanted):
                same_owner = found["metadata"].get("ownerReferences") == metadata["ownerReferences"]
                if shared and same_owner and wanted["spec"].items() <= found["spec"].items():
                    return None
            elif not shared:
                return (
                    f"a cluster can have only one APIService {name}, and the Service {provider} provides it here. "
                    "If that is an older kvbaton, upgrade it. Otherwise set autoscaling.mode to adapter, keda or none."
                )
            elif not stays_down:
                return None
            metadata["resourceVersion"] = found["metadata"]["resourceVersion"]
        # If a stranger has taken it since it was read, the version or the lack of force makes this a conflict.
        await self._services.patch_api_service(
            name,
            wanted,
            field_manager="kvbaton-scaler",
            force=bool(found),
            _content_type="application/apply-patch+yaml",
            _request_timeout=api.CALL_SECONDS,
        )
        log.info("registered the APIService %s", name)
        return None

    def _stays_down(self, found: dict[str, Any]) -> bool:
        conditions = {each["type"]: each["status"] for each in found.get("status", {}).get("conditions", ())}
        provider, rounds = self._outage
        rounds = rounds + 1 if provider == _provider(found) else 1
        self._outage = _provider(found), 0 if conditions.get("Available") == "True" else rounds
        return self._outage[1] > PATIENCE_ROUNDS

    async def _read(self, name: str) -> dict[str, Any] | None:
        try:
            found = await self._services.read_api_service(name, _request_timeout=api.CALL_SECONDS)
        except client.ApiException as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            return None
        return self._connection.sanitize_for_serialization(found)

    async def _wanted(self) -> dict[str, Any]:
        """Its owner is the release's ClusterRole, so that Kubernetes deletes it with the release."""
        manifest = json.loads((self._certs / MANIFEST).read_text())
        manifest["spec"]["caBundle"] = base64.b64encode((self._certs / "tls.crt").read_bytes()).decode()
        (owner,) = manifest["metadata"]["ownerReferences"]
        roles = client.RbacAuthorizationV1Api(self._connection)
        role = await roles.read_cluster_role(owner["name"], _request_timeout=api.CALL_SECONDS)
        owner["uid"] = self._connection.sanitize_for_serialization(role)["metadata"]["uid"]
        return manifest


def _provider(manifest: dict[str, Any]) -> str:
    service = manifest["spec"].get("service") or {}
    return f"{service.get('namespace')}/{service.get('name')}"
