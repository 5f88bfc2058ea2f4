"""The worker process: loads the model, then serves it."""

import asyncio
import gc
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

from kvbaton.checkpoint.checkpoint import Checkpoint
from kvbaton.checkpoint.draft import has_own_draft, open_draft
from kvbaton.checkpoint.preflight import open_checked
from kvbaton.cluster.desired_state import SAMPLE
from kvbaton.config.parallel import ParallelSizes
from kvbaton.config.settings import WorkerSettings
from kvbaton.errors import StartupError
from kvbaton.observability.telemetry import start_metrics
from kvbaton.rpc.discovery import Replicas
from kvbaton.rpc.server import Mesh, bind

from .engine.loaded_model import LoadedModel
from .executor.multiprocess import load_group
from .kv_tiers.tiers import check_tiers
from .model_loader.digest import hashing, sampled_digest
from .startup.preload import import_tensor_code
from .worker import Worker


async def run(settings: WorkerSettings) -> None:
    _check(settings)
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


def _check(settings: WorkerSettings) -> None:
    Mesh(settings).server()
    Replicas(settings.kvstore, "--kvstore")
    if settings.host in ("0.0.0.0", "::") and not settings.advertise_host:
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
    if settings.random_weights:
        return _load_ranks(settings, checkpoint, thread)
    stored = {"weights": checkpoint}
    if checkpoint.draft and not has_own_draft(checkpoint):
        stored["draft_weights"] = checkpoint.draft
    with ExitStack() as stack:
        digests = {field: stack.enter_context(hashing(each.weight_files())) for field, each in stored.items()}
        model = _load_ranks(settings, checkpoint, thread)
        try:
            fingerprint = model.model_info.fingerprint | {
                field: result() for field, result in digests.items()
            }
            fingerprint[SAMPLE] = sampled_digest(checkpoint.weight_files())
        except BaseException:
            model.close()
            raise
    return replace(model, model_info=replace(model.model_info, fingerprint=fingerprint))


def _load_ranks(settings: WorkerSettings, checkpoint: Checkpoint, thread: ThreadPoolExecutor) -> LoadedModel:
    if ParallelSizes.of(settings).ranks > 1:
        return load_group(settings, checkpoint, thread)
    import_tensor_code()
    from .startup.load import load

    model_info, runner, rank_pool = load(settings, checkpoint)
    return LoadedModel(
        model_info, lambda steps: [runner.launch(steps[0])], thread, [rank_pool], runner.controls
    )
