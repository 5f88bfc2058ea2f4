"""Loads one rank: chooses its back ends, and gives it a runner and a UCX agent. This is where torch comes in."""

import logging
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.util import find_spec
from typing import NamedTuple

import torch

from kvbaton.checkpoint.checkpoint import Checkpoint
from kvbaton.config.settings import WorkerSettings

from ..attention.registry import backends_for
from ..backends import Backend, Platform, resolve
from ..distributed.collectives import Ranks
from ..engine.loaded_model import ModelInfo
from ..kernels import invariance
from ..kernels.device import open_device, reserve_cores
from ..kv_transfer.transport import RankPool
from ..model_loader.sharded_loader import LoadOptions
from ..models.build import dry_run
from .runners import Runner, open_runner
from .transport import open_ucx

log = logging.getLogger(__name__)


class Loaded(NamedTuple):
    """One rank, loaded."""

    model_info: ModelInfo
    runner: Runner
    rank_pool: RankPool


def load(settings: WorkerSettings, checkpoint: Checkpoint, ranks: Ranks | None = None) -> Loaded:
    """Call this on the thread that will launch steps."""
    checkpoint, backends = choose_backends(settings, checkpoint, open_device(settings))
    log.info(
        "%s",
        "; ".join(f"{name}: {each.effective} (asked: {each.requested})" for name, each in backends.items()),
    )
    runner = open_runner(settings, checkpoint, ranks)
    modes = {None: "auto", True: "on", False: "off"}
    backends["deterministic"] = mode = Backend(modes[settings.deterministic], modes[invariance.enabled()])
    log.info("deterministic: %s (asked: %s)", mode.effective, mode.requested)
    if runner.device.type == "cpu":
        reserve_cores()
    with ThreadPoolExecutor(1) as beside:  # registering a GPU's pool leaves the interpreter free for a second
        beside.submit(runner.controls.prepare_grammars)
        ucx = open_ucx(settings, runner.pool) if backends["transport"].effective == "ucx" else None
    if not ucx:
        backends["transport"] = Backend(settings.transport, "grpc")
    model_info = ModelInfo(
        kv_spec=runner.kv_spec,
        pages=runner.pool.pages,
        host_pages=runner.host.pages,
        chunk_tokens=runner.chunk_tokens,
        context_length=checkpoint.context_length,
        identity=checkpoint.identity(),
        fingerprint=runner.fingerprint,
        layers=runner.depth,
        generates=checkpoint.generates,
        encoder=checkpoint.encoder,
        backends=backends,
        gpu=runner.device.type == "cuda",
        step_costs=runner.step_costs,
        tower=runner.tower,
        unsharded=runner.unsharded,
    )
    return Loaded(model_info, runner, RankPool(runner.pool, runner.slices, ucx, runner.host))


def choose_backends(
    settings: WorkerSettings, checkpoint: Checkpoint, device: torch.device
) -> tuple[Checkpoint, dict[str, Backend]]:
    """Also returns the checkpoint as those back ends will run it. The device need not be in this machine."""
    backends = resolve(settings, _platform(settings, checkpoint, device))
    native, keeps_all = (
        backends["attention"].effective != "transformers",
        backends["cache"].effective == "full",
    )
    return replace(checkpoint, native=native, keeps_all=keeps_all), backends


def _platform(settings: WorkerSettings, checkpoint: Checkpoint, device: torch.device) -> Platform:
    layers = "none" if checkpoint.encoder else "full"
    if checkpoint.native and not checkpoint.encoder:
        decoder = dry_run(replace(checkpoint, draft=None), torch.float32, LoadOptions(settings.page_size))
        layers = decoder.ctx.kv_layout.kind
    gpu_here = device.type == "cuda" and torch.cuda.is_available()
    return Platform(
        architecture=(checkpoint.config.get("architectures") or [checkpoint.config["model_type"]])[0],
        native=checkpoint.native,
        layers=layers,
        plain=checkpoint.generates and not checkpoint.nested,
        gpu=device.type == "cuda",
        attention_backends=backends_for(device),
        has_triton=not gpu_here or find_spec("triton") is not None,
        has_nixl=find_spec("nixl_cu13") is not None,
        ucx_tls=os.environ.get("UCX_TLS", ""),
        stored_formats=tuple(each.method for each in checkpoint.quant_configs),
        has_fp8=not gpu_here or torch.cuda.get_device_capability(device) >= (8, 9),
    )
