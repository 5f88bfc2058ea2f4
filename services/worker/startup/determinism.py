"""Decides whether a worker computes with batch invariance (see kernels/invariance.py)."""

from collections.abc import Iterator

import torch

from kvbaton.config.parallel import ParallelSizes
from kvbaton.config.settings import WorkerSettings
from kvbaton.errors import StartupError

from ..kernels.hopper.limits import takes_attention, takes_recurrence
from ..layers.attention import Attention
from ..layers.linear_attention import LinearAttention
from ..layers.moe import MoE
from ..models.decoder import Decoder


def is_deterministic(settings: WorkerSettings, decoder: Decoder | None, device_type: str) -> bool:
    """`decoder` is a dry run of this rank's part, if it is one of our families. A GPU need not be in this machine."""
    obstacle = next(_obstacles(settings, decoder, device_type), None)
    if settings.deterministic and obstacle:
        raise StartupError(f"--deterministic cannot work {obstacle}")
    if settings.deterministic is not None:
        return settings.deterministic
    return decoder is not None and not obstacle and _is_cheap(settings, decoder)


def fingerprint_of(settings: WorkerSettings) -> dict[str, str]:
    """Empty by default, since workers with other GPUs or ranks may then choose otherwise, and must still pair."""
    if settings.deterministic is None:
        return {}
    return {"deterministic": f"on at tp {settings.tp}" if settings.deterministic else "off"}


def _is_cheap(settings: WorkerSettings, decoder: Decoder) -> bool:
    """Where it costs less than our lead over vLLM. docs/determinism.md has the figures."""
    layout = decoder.ctx.kv_layout
    quantized = decoder.ctx.loader.params.quantized or layout.kv_dtype != layout.dtype
    alone = ParallelSizes.of(settings).ranks == 1
    return alone and not (quantized or layout.states or settings.max_adapters or settings.side_by_side)


def _obstacles(settings: WorkerSettings, decoder: Decoder | None, device_type: str) -> Iterator[str]:
    if device_type != "cuda" or (torch.cuda.is_available() and torch.cuda.get_device_capability()[0] != 9):
        yield "on this device; it needs a Hopper GPU, such as an H100 or H200"
    if not decoder:
        yield "for a model that `transformers` runs"
        return
    layout = decoder.ctx.kv_layout
    if layout.dtype.itemsize != 2:
        yield "in float32; --dtype bfloat16 would"
    if layout.extras or layout.kind == "latent":
        yield "with latent or sparse attention"
    for layer in decoder.layers:
        block = layer.attention
        if isinstance(block, Attention):
            group, bits = block.heads // block.kv_heads, 8 * block.kv.dtype.itemsize
            if not takes_attention(block.dim, group, layout.page_size, block.kv.dtype):
                yield f"with {bits}-bit heads of {block.dim} in groups of {group} and pages of {layout.page_size}"
        if isinstance(block, LinearAttention) and not takes_recurrence(sizes := block.recurrence.sizes):
            yield f"with recurrent heads of {sizes.value_dim} by {sizes.key_dim}"
        if isinstance(block, LinearAttention) and block.norm_spans_ranks:
            yield "with Mamba2 layers whose norm spans TP ranks; --tp 1 would"
        # A token's residual is added on its own DP rank, which changes the order of the experts' sum.
        if isinstance(layer.mlp, MoE) and settings.dp > 1:
            yield "with experts that are divided among DP ranks; --dp 1 would"
