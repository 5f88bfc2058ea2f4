"""Generates a release's keys and its scaler's certificate in the cluster, so that a rendered chart has no secret.

Neither is ever replaced: what its Secret has already stays.
"""

import argparse
import asyncio
import base64
import json
import secrets
import subprocess
import sys
from http import HTTPStatus
from pathlib import Path
from typing import Any

from kubernetes.aio import client

from . import api

KEYS = ("api-key", "admin-key", "mesh-token", "valkey-password")
CERTIFICATE_DAYS = 3650


async def complete(
    connection: client.ApiClient, namespace: str, metadata: dict[str, Any], fresh: dict[str, bytes]
) -> dict[str, bytes]:
    """Give a Secret this metadata, and those of the `fresh` values that it lacks. Returns all that it then holds."""
    core, name = client.CoreV1Api(connection), metadata["name"]
    call: dict[str, Any] = {"name": name, "namespace": namespace, "_request_timeout": api.CALL_SECONDS}
    while True:
        try:
            found = connection.sanitize_for_serialization(await core.read_namespaced_secret(**call))
        except client.ApiException as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            # RBAC can limit an apply to one name, and cannot limit a create.
            empty = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}}
            await core.patch_namespaced_secret(
                body=empty, field_manager="kvbaton", _content_type="application/apply-patch+yaml", **call
            )
            continue
        held = {key: base64.b64decode(value) for key, value in found.get("data", {}).items()}
        missing = {key: base64.b64encode(fresh[key]).decode() for key in fresh.keys() - held}
        # With the version, only one of two pods that start together can write.
        version = {"resourceVersion": found["metadata"]["resourceVersion"]}
        try:
            await core.patch_namespaced_secret(
                body={"metadata": metadata | version, "data": missing},
                _content_type="application/merge-patch+json",
                **call,
            )
            return fresh | held
        except client.ApiException as error:
            if error.status != HTTPStatus.CONFLICT:
                raise


def self_signed(host: str, folder: Path) -> dict[str, bytes]:
    """A certificate that is its own authority, as the files of a TLS Secret."""
    subprocess.run(
        [
            *("openssl", "req", "-x509", "-nodes", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"),
            *("-subj", "/CN=kvbaton-scaler", "-addext", f"subjectAltName=DNS:{host}"),
            *("-days", str(CERTIFICATE_DAYS), "-keyout", "tls.key", "-out", "tls.crt"),
        ],
        cwd=folder,
        check=True,
    )
    return {name: (folder / name).read_bytes() for name in ("tls.crt", "tls.key")}


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("keys").add_argument("metadata", type=json.loads, help="of the Secret")
    certificate = commands.add_parser("certificate")
    certificate.add_argument("secret")
    certificate.add_argument("service")
    certificate.add_argument("folder", type=Path, help="gets a file for each key of the Secret")
    args = parser.parse_args()
    configuration, namespace = api.in_cluster("generating credentials")
    async with client.ApiClient(configuration) as connection:
        if args.command == "keys":
            fresh = {key: secrets.token_hex(20).encode() for key in KEYS}
            await complete(connection, namespace, args.metadata, fresh)
        else:
            fresh = self_signed(f"{args.service}.{namespace}.svc", args.folder)
            for name, data in (await complete(connection, namespace, {"name": args.secret}, fresh)).items():
                (args.folder / name).write_bytes(data)


if __name__ == "__main__":
    try:
        asyncio.run(main())
    except api.FAILURES as error:
        sys.exit(f"cannot write the Secret: {api.describe(error)}")
