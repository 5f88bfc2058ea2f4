"""Reaches the API server from inside a pod, as that pod's service account."""

from pathlib import Path

import aiohttp
from kubernetes.aio import client, config

from ..errors import StartupError

NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
COMPONENT_LABEL = "app.kubernetes.io/component"
CALL_SECONDS = 10.0
# All that a call raises when the API server refuses, is away, or is cut off in mid-answer.
FAILURES = (client.ApiException, aiohttp.ClientError, OSError, ValueError)


def in_cluster(what: str) -> tuple[client.Configuration, str]:
    """The client's configuration and the pod's namespace. `what` names the feature that needs them."""
    configuration = client.Configuration()
    try:
        config.load_incluster_config(configuration)
        return configuration, NAMESPACE_FILE.read_text().strip()
    except (config.ConfigException, OSError) as error:
        raise StartupError(f"{what} works only in a pod that has a service account token: {error}") from None


def describe(error: Exception) -> str:
    if isinstance(error, client.ApiException):
        return f"{error.status} {error.reason}"
    return str(error) or type(error).__name__
