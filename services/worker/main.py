"""The worker process: loads the model, then serves it."""

import asyncio
import gc
import signal
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial

from kvbaton.checkpoint.checkpoint import Checkpoint
from kvbaton.checkpoint.draft import has_own_draft, open_draft
from kvbaton.checkpoint.preflight import open_checked
from kvbaton.cluster.desired_state import SAMPLE
from kvbaton.config.addresses import WILDCARDS
from kvbaton.config.parallel import ParallelSizes
from kvbaton.config.settings import WorkerSettings
from kvbaton.errors import StartupError
from kvbaton.observability.telemetry import start_metrics
from kvbaton.rpc.discovery import Replicas
from kvbaton.rpc.server import Mesh, bind

from .engine.loaded_model import LoadedModel
from .executor.multiprocess import load_group
from .executor.nodes.agreement import check_nodes
from .executor.nodes.follower import follow
from .executor.nodes.leader import load_across_nodes
from .kv_tiers.tiers import check_tiers
from .model_loader.digest import hashing, sampled_digest
from .startup.preload import import_tensor_code
from .worker import Worker


async def run(settings: WorkerSettings) -> None:
    _check(settings)
    if settings.node_rank:
        return await _run_follower(settings)
    if settings.nnodes > 1 and settings.host in WILDCARDS:
        settings = replace(settings, advertise_host=settings.advertise_host or settings.master_addr)
    with bind(settings.host, settings.port) as holder:  # a busy port fails before the weights load
        port = holder.getsockname()[1]
        metrics_port = start_metrics(settings)
        checkpoint = open_checked(settings, _before_download, weights=not settings.random_weights)
        thread = ThreadPoolExecutor(1, "step-launcher")
        model = await asyncio.wrap_future(thread.submit(load_model, settings, checkpoint, thread))
        worker = Worker(settings, model, port, metrics_port)

        def on_ready() -> None:
            gc.freeze()  # a full collection of torch's objects would stall every stream
            sys.setswitchinterval(0.0005)  # the launcher must get the interpreter well within a step
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, worker.leave.set)

        await worker.serve(on_ready)


async def _run_follower(settings: WorkerSettings) -> None:
    start_metrics(settings)  # both ports are for health checks alone
    server = (mesh := Mesh(settings)).server()
    await mesh.listen(server, settings.port)
    weights = not settings.random_weights
    checkpoint = await asyncio.to_thread(open_checked, settings, _before_download, weights=weights)
    checkpoint = replace(checkpoint, draft=await asyncio.to_thread(open_draft, settings, checkpoint))
    try:
        with _digesting(settings, checkpoint) as digests:
            await follow(settings, checkpoint, digests, partial(server.set_ready, True))
    finally:
        await server.stop()


def _check(settings: WorkerSettings) -> None:
    check_nodes(settings)
    Mesh(settings).server()
    Replicas(settings.kvstore, "--kvstore")
    if settings.host in WILDCARDS and not settings.advertise_host and settings.nnodes == 1:
        raise StartupError(
            f"--host {settings.host} needs --advertise-host, the address at which peers reach it"
        )
    check_tiers(settings)
    if settings.pp > 1 and settings.role != "prefill":
        raise StartupError("--pp is for --role prefill: a decode step would wait for every stage in turn")


def _before_download(settings: WorkerSettings, checkpoint: Checkpoint) -> None:
    import_tensor_code()
    from .startup.inspection import refuse_early

    refuse_early(settings, checkpoint)


def load_model(settings: WorkerSettings, checkpoint: Checkpoint, thread: ThreadPoolExecutor) -> LoadedModel:
    """Call this on `thread`. A single rank runs in this process."""
    checkpoint = replace(checkpoint, draft=open_draft(settings, checkpoint))
    with _digesting(settings, checkpoint) as digests:
        model = _load_ranks(settings, checkpoint, thread, digests)
        try:
            fingerprint = model.model_info.fingerprint | digests()
        except BaseException:
            model.close()
            raise
    return replace(model, model_info=replace(model.model_info, fingerprint=fingerprint))


@contextmanager
def _digesting(settings: WorkerSettings, checkpoint: Checkpoint) -> Iterator[Callable[[], dict[str, str]]]:
    """Yields a function that gives the fingerprint's fields for the weights. Call it once they are loaded."""
    if settings.random_weights:
        yield dict
        return
    stored = {"weights": checkpoint}
    if checkpoint.draft and not has_own_draft(checkpoint):
        stored["draft_weights"] = checkpoint.draft
    with ExitStack() as stack:
        digests = {field: stack.enter_context(hashing(each.weight_files())) for field, each in stored.items()}
        digests[SAMPLE] = lambda: sampled_digest(checkpoint.weight_files())
        yield cache(lambda: {field: result() for field, result in digests.items()})


def _load_ranks(
    settings: WorkerSettings,
    checkpoint: Checkpoint,
    thread: ThreadPoolExecutor,
    digests: Callable[[], dict[str, str]],
) -> LoadedModel:
    if settings.nnodes > 1:
        return load_across_nodes(settings, checkpoint, thread, digests)
    if ParallelSizes.of(settings).ranks > 1:
        return load_group(settings, checkpoint, thread)
    import_tensor_code()
    from .startup.load import load

    model_info, runner, rank_pool = load(settings, checkpoint)
    return LoadedModel(
        model_info, lambda steps: [runner.launch(steps[0])], thread, [rank_pool], runner.controls
    )
