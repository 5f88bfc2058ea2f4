"""The scaler process."""

import asyncio
import logging
from contextlib import AsyncExitStack
from pathlib import Path

from kubernetes.aio import client
from prometheus_client import REGISTRY

from kvbaton.config.settings import ScalerSettings
from kvbaton.kube import api
from kvbaton.observability.telemetry import start_metrics
from kvbaton.rpc.discovery import Replicas
from kvbaton.rpc.lifecycle import on_sigterm, spawn
from kvbaton.rpc.server import Mesh
from kvbaton.v1.mesh_pb2 import WORKER_STATE_READY

from .demand import ACTIVE, Demand, deletion_costs
from .metrics_api.registration import Registration
from .metrics_api.server import MetricsApi
from .pods.deletion_cost import keep_costs
from .pods.groups import keep_whole
from .pods.rollouts import Rollouts
from .pods.zero import Zero
from .sources import POLL_SECONDS, WINDOW_SAMPLES, Sources

log = logging.getLogger(__name__)


async def run(settings: ScalerSettings) -> None:
    configuration, namespace = api.in_cluster("the scaler")
    schedulers = Replicas(settings.scheduler, "--scheduler")
    tokenizers = Replicas(settings.tokenizer_metrics, "--tokenizer-metrics")
    mesh = Mesh(settings)
    server = mesh.server()  # for health only
    sources, demand = Sources(settings, mesh), Demand(settings.release, WINDOW_SAMPLES)
    REGISTRY.register(demand)
    metrics_port = start_metrics(settings)

    async def sample() -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            demand.add(sources.sample())

    def active() -> bool | None:
        return None if (mean := demand.mean(ACTIVE)) is None else mean > 0

    def serving() -> bool:
        return any(member.state == WORKER_STATE_READY for member in sources.members())

    async with AsyncExitStack() as stack:
        connection = await stack.enter_async_context(client.ApiClient(configuration))
        if settings.metrics_api_certs:
            certs = Path(settings.metrics_api_certs)
            metrics_api = MetricsApi(demand, connection, namespace, certs)
            await metrics_api.start(settings.host, settings.metrics_api_port)
            stack.push_async_callback(metrics_api.stop)
            stack.callback(spawn(metrics_api.refresh()).cancel)
            stack.callback(spawn(Registration(connection, certs).keep()).cancel)
        for work in (
            schedulers.for_each(sources.follow_scheduler),
            tokenizers.for_each(sources.follow_tokenizer),
            sample(),
            Rollouts(connection, namespace, settings.release).tend(),
            keep_whole(connection, namespace, settings.release),
            Zero(connection, namespace, settings).tend(active, serving),
            keep_costs(client.CoreV1Api(connection), namespace, lambda: deletion_costs(sources.members())),
        ):
            stack.callback(spawn(work).cancel)
        await mesh.listen(server, settings.port)
        stack.push_async_callback(server.stop)
        await server.set_ready(True)
        log.info("ready, metrics on port %d", metrics_port)
        await on_sigterm().wait()
