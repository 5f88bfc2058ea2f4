"""Follows the pods behind a Service, through its EndpointSlices."""

import asyncio
import logging
import random
from collections.abc import AsyncIterator, Iterable
from http import HTTPStatus

from kubernetes.aio import client, watch

from kvbaton.config.addresses import join_address
from kvbaton.kube import api

log = logging.getLogger(__name__)
WATCH_SECONDS = 60  # a connection that died without a word is given up a little after this
RETRY_SECONDS = 1.0


class Endpoints:
    """A pod is a replica from the time that it is ready until it is gone.

    So one that drains stays in reach of the work that it has left, and a slow probe drops nobody.
    """

    def __init__(self, service: str, port: int, flag: str) -> None:
        self._service = service
        self._port = port
        self._configuration, self._namespace = api.in_cluster(f"{flag} k8s://")

    async def changes(self) -> AsyncIterator[list[str]]:
        """While the API server is away, the last list stands."""
        known: list[str] | None = None
        async for slices in self._slices():
            if (addresses := self._replicas(slices, known or [])) != known:
                known = addresses
                yield addresses

    def _replicas(self, slices: Iterable[client.V1EndpointSlice], known: list[str]) -> list[str]:
        by_pod: dict[str, str] = {}  # a pod of a dual-stack Service is in two slices
        for each in sorted(slices, key=lambda each: each.address_type):
            for endpoint in each.endpoints or ():
                address = join_address(endpoint.addresses[0], self._port)
                if address in known or not endpoint.conditions or endpoint.conditions.ready is not False:
                    by_pod.setdefault((endpoint.target_ref and endpoint.target_ref.name) or address, address)
        return sorted(set(by_pod.values()))

    async def _slices(self) -> AsyncIterator[Iterable[client.V1EndpointSlice]]:
        complaint = None
        # One Watch for all: making one loads the system's certificates, which would stall a worker's loop.
        async with client.ApiClient(self._configuration) as connection, watch.Watch() as watcher:
            while True:
                try:
                    async for slices in self._list_and_watch(client.DiscoveryV1Api(connection), watcher):
                        complaint = None
                        yield slices
                except Exception as error:  # Watch raises the base class for an answer that it does not know
                    expired = getattr(error, "status", None) == HTTPStatus.GONE
                    if not expired and complaint != (complaint := api.describe(error)):
                        log.warning("cannot watch the EndpointSlices of %s: %s", self._service, complaint)
                await watcher.close()
                # Spread out, or every pod of a fleet would list at the moment that the API server is back.
                await asyncio.sleep(RETRY_SECONDS * random.random())

    async def _list_and_watch(
        self, discovery: client.DiscoveryV1Api, watcher: watch.Watch
    ) -> AsyncIterator[Iterable[client.V1EndpointSlice]]:
        """Every watch starts from a new list, so it does not matter how the last one ended."""
        selector = f"kubernetes.io/service-name={self._service}"
        listed = await discovery.list_namespaced_endpoint_slice(
            self._namespace, label_selector=selector, _request_timeout=api.CALL_SECONDS
        )
        slices = {each.metadata.name: each for each in listed.items if each.metadata}
        yield slices.values()
        async for event in watcher.stream(
            discovery.list_namespaced_endpoint_slice,
            self._namespace,
            label_selector=selector,
            resource_version=listed.metadata and listed.metadata.resource_version,
            timeout_seconds=WATCH_SECONDS,
            _request_timeout=WATCH_SECONDS + api.CALL_SECONDS,
        ):
            if not isinstance(event, dict):
                raise ValueError("the watch was cut off in an event")
            if event["type"] == "DELETED":
                slices.pop(event["object"].metadata.name, None)
            elif event["type"] != "BOOKMARK":
                slices[event["object"].metadata.name] = event["object"]
            yield slices.values()
