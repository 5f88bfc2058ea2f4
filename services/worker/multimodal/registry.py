"""Chooses a checkpoint's vision or audio tower, and works out the limits that it runs within."""

import logging
from dataclasses import replace

from kvbaton.checkpoint.checkpoint import Checkpoint
from kvbaton.config.parallel import ParallelSizes
from kvbaton.errors import StartupError

from ..model_loader.config import refusals
from ..model_loader.safetensors_reader import SafetensorsFiles
from ..model_loader.sharded_loader import Loader
from ..models.decoder import Decoder
from ..protocol.tower import TowerSpec, matmul_flops
from .idefics3 import Idefics3Tower
from .qwen2_5_vl import Qwen25Tower
from .qwen3_asr import Qwen3AsrTower
from .qwen3_vl import Qwen3Tower
from .tower import PATCHES_AT_ONCE, Tower

log = logging.getLogger(__name__)
# By model type, as in kvbaton/checkpoint/vision.py and audio.py.
TOWERS: dict[str, type[Tower]] = {
    "idefics3": Idefics3Tower,
    "qwen2_5_vl": Qwen25Tower,
    "qwen3_vl": Qwen3Tower,
    "qwen3_vl_moe": Qwen3Tower,
    "qwen3_5": Qwen3Tower,
    "qwen3_5_moe": Qwen3Tower,
    "qwen3_asr": Qwen3AsrTower,
}
_LEAST_FLOPS = {"cuda": 2e12, "cpu": 0.0}  # a few milliseconds


def load_tower(checkpoint: Checkpoint, loader: Loader) -> Tower | None:
    """None if only text is served, and on later pipeline stages."""
    if not (checkpoint.media and loader.ranks.first_stage):
        return None
    return TOWERS[checkpoint.config["model_type"]](checkpoint, loader)


def check_tower(checkpoint: Checkpoint, dry_run: Loader) -> Tower | None:
    """Add the tower to a dry run of the decoder."""
    try:
        with refusals():
            return load_tower(checkpoint, dry_run)
    except StartupError as error:
        raise StartupError(f"the model's tower: {error}; --language-model-only serves the text") from None


def served_part(checkpoint: Checkpoint, *, random_weights: bool) -> Checkpoint:
    """With only text if the tower is not among the weights, as fine-tunes for text often leave it out."""
    if not checkpoint.media or random_weights:
        return checkpoint
    roots = TOWERS[checkpoint.config["model_type"]].roots
    if any(name.startswith(roots) for name in SafetensorsFiles(checkpoint)):
        return checkpoint
    log.warning("serving only text, since the model's weights have no tower for images or audio")
    return replace(checkpoint, vision=None, audio=None)


def tower_spec(
    tower: Tower, whole: Decoder, device_type: str, chunk_tokens: int, sizes: ParallelSizes
) -> TowerSpec:
    """`tower` and `whole` are a dry run on one rank, so that all ranks come to the same limits."""
    checkpoint, shape, pp = whole.ctx.checkpoint, tower.shape, sizes.pp
    if tower.deepstack > (first_stage := min(whole.depth // pp, whole.depth - 1)):
        raise StartupError(
            f"the vision tower adds to the decoder's first {tower.deepstack} layers, and with a pp size of {pp} "
            f"it can reach only {first_stage}; a smaller pp size or --language-model-only would work"
        )
    media = checkpoint.media
    assert media
    most = max(media.least_tokens, min(media.most_tokens, checkpoint.context_length))
    return TowerSpec(
        shape,
        most_tokens=most,
        batch_tokens=max(media.least_tokens, PATCHES_AT_ONCE[device_type] // shape.patches_per_token),
        cache_tokens=2 * max(most, chunk_tokens),  # so that a prompt can overtake one that is within an image
        token_bytes=(1 + tower.deepstack) * whole.hidden * whole.ctx.loader.params.dtype.itemsize,
        token_flops=matmul_flops(whole.hidden) * whole.depth / sizes.shards,
        least_flops=_LEAST_FLOPS[device_type],
    )
