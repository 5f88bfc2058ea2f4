"""Says what a worker would hold, from dry runs on the meta device. It reads no weights and needs no GPU."""

from collections.abc import Collection
from dataclasses import replace

import torch

from kvbaton.checkpoint.checkpoint import Checkpoint
from kvbaton.checkpoint.draft import open_draft
from kvbaton.checkpoint.preflight import WorkerReport
from kvbaton.checkpoint.weight_files import indexed_names, is_downloaded
from kvbaton.config.parallel import ParallelSizes, ranks_per_node
from kvbaton.config.settings import WorkerSettings
from kvbaton.errors import StartupError

from ..distributed.collectives import Ranks
from ..kernels.device import open_device
from ..kvcache.layout import KVLayout
from ..kvcache.sizing import (
    GIB,
    UNCOUNTED_GPU_BYTES,
    asked_pages,
    check_room,
    free_bytes,
    gpu_pool_pages,
    host_pool_pages,
)
from ..lora.slots import LoraSlots
from ..lora.targets import find_targets
from ..model_loader.config import parse_config, refusals
from ..model_loader.parameters import Parameters
from ..model_loader.safetensors_reader import NoWeights, SafetensorsFiles
from ..model_loader.sharded_loader import Loader
from ..models.bert import Encoder
from ..models.build import load_decoder
from ..models.mtp import Mtp
from .load import choose_backends
from .plan import LoadPlan

_META = torch.device("meta")
_GRAPH_BYTES = GIB // 2


def inspect(settings: WorkerSettings, checkpoint: Checkpoint, gpu_bytes: int | None) -> WorkerReport:
    """For GPUs with this much free memory each, or else for this machine's CPU. Refuses what start-up would."""
    device = torch.device("cuda" if gpu_bytes else "cpu")
    draft = open_draft(replace(settings, random_weights=True), checkpoint)
    checkpoint, backends = choose_backends(settings, replace(checkpoint, draft=draft), device)
    chosen, dtype = (
        {name: each.effective for name, each in backends.items()},
        _dtype(settings, checkpoint, device),
    )
    free = gpu_bytes or free_bytes(device)
    if checkpoint.encoder:
        with refusals():
            Encoder(checkpoint, loader := Loader(NoWeights(), Parameters(_META, dtype)))
        held_as, size = str(dtype).removeprefix("torch."), loader.params.nbytes
        return WorkerReport(chosen, held_as, size, UNCOUNTED_GPU_BYTES, 0, 0, None if size < free else 0)
    sizes = ParallelSizes.of(settings)
    ends = {0, sizes.shards - sizes.tp}  # the first and the last stage have the embedding and the head
    plans = [LoadPlan(settings, checkpoint, device.type, dtype, Ranks(sizes, rank)) for rank in ends]
    loaders = [_loaded(settings, checkpoint, plan) for plan in plans]
    weight_bytes = max(loader.params.nbytes for loader in loaders)
    layout = max((loader.kv_layout for loader in loaders), key=lambda each: each.format.nbytes)
    spec, page_bytes, step_bytes = (
        layout.kv_spec,
        layout.format.nbytes,
        _step_bytes(settings, checkpoint, plans[0]),
    )
    own_bytes = weight_bytes + step_bytes * bool(gpu_bytes)
    pages = _pool_pages(settings, checkpoint, layout, device, free, own_bytes)
    request_pages = spec.hybrid_pages_to_reach(checkpoint.context_length)
    # Windows take pages for a request's first tokens only.
    blocks = (pages - spec.state_pages) // max(1, spec.full + spec.window_groups)
    blocks = max(blocks, pages - request_pages) if spec.full else blocks
    return WorkerReport(
        chosen,
        plans[0].held_as,
        weight_bytes,
        step_bytes,
        spec.full * page_bytes / spec.page_size,
        request_pages * page_bytes,
        max(0, blocks) * spec.page_size,
    )


def refuse_early(settings: WorkerSettings, checkpoint: Checkpoint) -> None:
    """Refuse what this worker would on its own device, and weights that alone are too large for it."""
    free = free_bytes(device := open_device(settings))
    report = inspect(settings, checkpoint, free if device.type == "cuda" else None)
    check_room(report.weight_bytes, report.held_as, device, free)


def _dtype(settings: WorkerSettings, checkpoint: Checkpoint, device: torch.device) -> torch.dtype:
    """As `choose_dtype` on a GPU that has bfloat16, which need not be here."""
    if settings.dtype != "auto":
        return getattr(torch, settings.dtype)
    if device.type == "cpu":
        return torch.float32
    return torch.float16 if parse_config(checkpoint.config).dtype == torch.float16 else torch.bfloat16


def _loaded(settings: WorkerSettings, checkpoint: Checkpoint, plan: LoadPlan) -> Loader:
    """A loader that has all of the rank's weights and LoRA slots."""
    if not (plan.whole and plan.own):
        with _META:
            load_decoder(
                checkpoint, loader := Loader(NoWeights(), Parameters(_META, plan.dtype), plan.options)
            )
        return loader
    ctx = plan.own.ctx
    if isinstance(plan.whole.draft, Mtp):
        plan.whole.draft.check_stored(_stored_names(checkpoint))
    if settings.max_adapters:
        targets = find_targets(plan.whole, settings, settings.dp)
        LoraSlots(settings.max_adapters, targets, ctx.linears, ctx.loader.params, 1, plan.chunk_tokens)
    return ctx.loader


def _stored_names(checkpoint: Checkpoint) -> Collection[str]:
    """From the weights' headers if they are here, and otherwise from their index, if there is one."""
    if not is_downloaded(checkpoint.folder, checkpoint.config):
        return indexed_names(checkpoint.folder)
    return SafetensorsFiles(checkpoint)


def _step_bytes(settings: WorkerSettings, checkpoint: Checkpoint, plan: LoadPlan) -> int:
    """A worker measures this. The estimate counts a chunk's widest activations and a full step's logits."""
    config = checkpoint.text_config
    hidden, chosen = config["hidden_size"], config.get("num_experts_per_tok") or 0
    width = config.get("intermediate_size") or 4 * hidden
    experts = chosen * (hidden + (config.get("moe_intermediate_size") or width))
    if settings.dp > 1:  # each rank gathers the tokens of all, and sums the experts' outputs for them
        experts = settings.dp * (experts + 2 * hidden)
    activations = (
        plan.chunk_tokens * (8 * hidden + max(3 * width // settings.tp, experts)) * plan.dtype.itemsize
    )
    logits = 4 * settings.max_running * config.get("vocab_size", 0) * torch.float32.itemsize
    images = 2 * plan.tower.cache_tokens * plan.tower.token_bytes if plan.tower else 0
    return activations + logits + images + _GRAPH_BYTES + UNCOUNTED_GPU_BYTES


def _pool_pages(
    settings: WorkerSettings,
    checkpoint: Checkpoint,
    layout: KVLayout,
    device: torch.device,
    free: int,
    own: int,
) -> int:
    """0 if there is no room for a pool."""
    spec, page_bytes, on_gpu = layout.kv_spec, layout.format.nbytes, device.type == "cuda"
    left = free - own * settings.device_workers * (1 if on_gpu else ranks_per_node(settings))
    try:
        if settings.kv_tokens:
            pages = asked_pages(settings, spec, settings.kv_tokens)
            return pages if pages * page_bytes <= left else 0
        if on_gpu:
            return gpu_pool_pages(settings, page_bytes, free, own)
        return host_pool_pages(settings, spec, checkpoint.context_length, page_bytes, left)
    except StartupError:
        return 0
