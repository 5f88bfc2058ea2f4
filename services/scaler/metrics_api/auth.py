"""Who calls the metrics API, and whether they may: the checks that the aggregation layer requires of a server.

The API server proves by a client certificate that it is the front proxy, names the user in headers, and is
asked in turn what that user may do.
"""

import json
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from aiohttp import web
from kubernetes.aio import client
from multidict import CIMultiDictProxy

from kvbaton.kube import api


@dataclass(frozen=True)
class FrontProxy:
    """How the cluster says that its front proxy is to be recognised."""

    authority: str  # PEM
    names: list[str]  # common names; with none, any certificate of the authority will do
    user_headers: list[str]
    group_headers: list[str]
    extra_prefixes: list[str]

    @classmethod
    async def read(cls, connection: client.ApiClient) -> "FrontProxy":
        published = await client.CoreV1Api(connection).read_namespaced_config_map(
            "extension-apiserver-authentication", "kube-system", _request_timeout=api.CALL_SECONDS
        )
        data = published.data or {}
        if not (authority := data.get("requestheader-client-ca-file")):
            raise ValueError(
                "the cluster has no aggregation layer: it publishes no requestheader-client-ca-file"
            )
        lists = ("allowed-names", "username-headers", "group-headers", "extra-headers-prefix")
        return cls(
            authority, *(json.loads(data.get(f"requestheader-{each}") or "[]") or [] for each in lists)
        )

    def tls(self, certs: Path) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certs / "tls.crt", certs / "tls.key")
        context.load_verify_locations(cadata=self.authority)
        context.verify_mode = ssl.CERT_REQUIRED
        return context

    def user_of(self, request: web.Request) -> dict[str, Any] | None:
        """The user's fields of an access review; None if the caller is not the proxy, or names nobody."""
        certificate = request.get_extra_info("peercert") or {}
        names = {
            value for part in certificate.get("subject", ()) for key, value in part if key == "commonName"
        }
        if not certificate or (self.names and names.isdisjoint(self.names)):
            return None
        headers = request.headers
        if not (user := next(filter(None, map(headers.get, self.user_headers)), None)):
            return None
        groups = [group for header in self.group_headers for group in headers.getall(header, ())]
        return {"user": user, "groups": groups, "extra": self._extra(headers)}

    def _extra(self, headers: CIMultiDictProxy[str]) -> dict[str, list[str]]:
        extra: dict[str, list[str]] = {}
        for prefix in self.extra_prefixes:
            for name, value in headers.items():
                if name.lower().startswith(prefix.lower()):
                    extra.setdefault(unquote(name[len(prefix) :].lower()), []).append(value)
        return extra


async def is_allowed(connection: client.ApiClient, spec: dict[str, Any]) -> bool:
    review = client.V1SubjectAccessReview.from_dict({"spec": spec})
    assert review is not None
    answer = await client.AuthorizationV1Api(connection).create_subject_access_review(
        review, _request_timeout=api.CALL_SECONDS
    )
    return bool(answer.status and answer.status.allowed)
