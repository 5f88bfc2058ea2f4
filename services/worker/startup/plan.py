"""What a rank will load, worked out on the meta device before any weight is read."""

from functools import partial

import torch

from kvbaton.checkpoint.checkpoint import Checkpoint
from kvbaton.checkpoint.quant_config import QuantConfig
from kvbaton.config.settings import WorkerSettings
from kvbaton.errors import StartupError

from ..batching.batch_builder import CPU_CHUNK
from ..distributed.collectives import Ranks
from ..kernels.fp8_ref import FP8
from ..model_loader.sharded_loader import LoadOptions
from ..models.build import dry_run
from ..models.decoder import Decoder
from ..multimodal.registry import check_tower, tower_spec
from ..protocol.tower import TowerSpec
from ..quantization.formats import WeightFormats
from .determinism import is_deterministic


class LoadPlan:
    """Making one refuses the configs and flags that cannot work."""

    def __init__(
        self,
        settings: WorkerSettings,
        checkpoint: Checkpoint,
        device_type: str,
        dtype: torch.dtype,
        ranks: Ranks,
    ) -> None:
        usual = 8192 if device_type == "cuda" else CPU_CHUNK
        # Smaller chunks let a prompt of the usual size keep all stages busy.
        self.chunk_tokens = settings.chunk_tokens or max(64, usual // ranks.sizes.pp)
        if settings.layerwise_tokens >= self.chunk_tokens:
            raise StartupError(
                f"--layerwise-tokens {settings.layerwise_tokens} would never pause a step of at most "
                f"{self.chunk_tokens} tokens; lower it, or raise --chunk-tokens"
            )
        self.dtype, self.quant_configs = dtype, checkpoint.quant_configs
        if not self.quant_configs and settings.weight_dtype != "auto":
            self.quant_configs = [QuantConfig(settings.weight_dtype)]
        self.options = LoadOptions(
            settings.page_size,
            FP8 if settings.kv_dtype == "fp8" else None,
            quantize_all=settings.weight_dtype != "auto",
            attention=settings.attention,
        )
        # Dry runs of the model on one rank, and of this rank's part. A `transformers` class has none.
        self.whole: Decoder | None = None
        self.own: Decoder | None = None
        self.tower: TowerSpec | None = None
        if checkpoint.native:
            self._dry_run(settings, checkpoint, device_type, ranks)
        self.deterministic = is_deterministic(settings, self.own, device_type)

    def _dry_run(
        self, settings: WorkerSettings, checkpoint: Checkpoint, device_type: str, ranks: Ranks
    ) -> None:
        build = partial(dry_run, checkpoint, self.dtype, self.options, self.quant_configs)
        self.whole = self.own = build()
        self.whole.ctx.ranks.check(ranks.sizes)
        if tower := check_tower(checkpoint, self.whole.ctx.loader):
            self.tower = tower_spec(tower, self.whole, device_type, self.chunk_tokens, ranks.sizes)
        if settings.side_by_side and (tower or self.whole.ctx.kv_layout.kv_spec.is_hybrid):
            # Snapshots rely on the order of steps, and a tower would hold up the streams.
            what = "a tower; add --language-model-only" if tower else "sliding-window or recurrent layers"
            raise StartupError(f"--side-by-side cannot work with {what}")
        if ranks.sizes.ranks > 1:
            self.own = build(ranks, self.whole.ctx.kv_layout.kv_spec)
            check_tower(checkpoint, self.own.ctx.loader)

    @property
    def held_as(self) -> str:
        """The weights' format, for messages."""
        label = WeightFormats(self.quant_configs, torch.device("meta")).label
        return label or str(self.dtype).removeprefix("torch.")
