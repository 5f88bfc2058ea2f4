"""The scheduler process: the router that queues requests and picks their workers."""

import logging

from kvbaton.config.settings import SchedulerSettings
from kvbaton.observability.telemetry import start_metrics
from kvbaton.rpc.discovery import Replicas
from kvbaton.rpc.lifecycle import on_sigterm, spawn, wait_for
from kvbaton.rpc.server import Mesh, join_address
from kvbaton.v1.scheduler_pb2_grpc import add_SchedulerServicer_to_server

from .service import SchedulerService

log = logging.getLogger(__name__)


async def run(settings: SchedulerSettings) -> None:
    stores = Replicas(settings.kvstore, "--kvstore")
    mesh = Mesh(settings)
    scheduler, server = SchedulerService(settings, mesh), mesh.server()
    server.add("Scheduler", add_SchedulerServicer_to_server, scheduler)
    metrics_port = start_metrics(settings)
    port = await mesh.listen(server, settings.port)
    background = [
        spawn(work)
        for work in (
            scheduler.tick(),
            scheduler.steer(),
            scheduler.log_warnings(),
            scheduler.stores.tend(),
            stores.for_each(scheduler.stores.watch),
            stores.for_each(scheduler.lookups.connect),
        )
    ]
    try:
        while not await wait_for(lambda: scheduler.stores.heard, 30):
            log.warning("no KV store has answered at %s", settings.kvstore)
        await server.set_ready(True)
        log.info("ready at %s, metrics on port %d", join_address(settings.host, port), metrics_port)
        # There is nothing to drain: API servers send what was queued to another replica, with its age.
        await on_sigterm().wait()
    finally:
        for task in background:
            task.cancel()
        await server.stop()
