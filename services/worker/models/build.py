"""Builds a checkpoint's decoder: from its family's blocks, or else from its `transformers` class."""

from collections.abc import Sequence
from importlib import import_module

import torch

from kvbaton.checkpoint.checkpoint import Checkpoint
from kvbaton.checkpoint.draft import has_own_draft
from kvbaton.checkpoint.hf_config import DECODERS
from kvbaton.checkpoint.quant_config import QuantConfig
from kvbaton.errors import StartupError

from ..distributed.collectives import Ranks
from ..kvcache.spec import KVCacheSpec
from ..model_loader.config import refusals
from ..model_loader.parameters import Parameters
from ..model_loader.safetensors_reader import NoWeights, Weights
from ..model_loader.sharded_loader import Loader, LoadOptions
from .decoder import Decoder, Model
from .eagle import Eagle
from .mtp import Mtp


def load_decoder(
    checkpoint: Checkpoint, loader: Loader, draft: Weights | None = None, whole: KVCacheSpec | None = None
) -> Model:
    """This also arranges `loader.kv_layout`. One of several ranks needs the `whole` model's KV cache spec."""
    module = ".transformers_backend"
    if checkpoint.native:
        if (kind := checkpoint.text_config["model_type"]) not in DECODERS:
            raise StartupError(f"no family has the model type {kind}")
        module = f".families.{DECODERS[kind].family}"
    family = import_module(module, __package__)
    decoder = family.load(checkpoint, loader)
    if has_own_draft(checkpoint):
        decoder.draft = Mtp(family.mtp_layout(decoder.ctx), decoder)
    elif checkpoint.draft and draft:
        decoder.draft = Eagle(checkpoint.draft, loader.for_draft(draft), decoder)
    loader.kv_layout.arrange(keeps_all=checkpoint.keeps_all or not checkpoint.native, whole=whole)
    return decoder


def dry_run(
    checkpoint: Checkpoint,
    dtype: torch.dtype,
    options: LoadOptions,
    quant_configs: Sequence[QuantConfig] = (),
    ranks: Ranks | None = None,
    whole: KVCacheSpec | None = None,
) -> Decoder:
    """Build a native decoder on the meta device, which checks its whole config and reads no weights.

    Its `ctx.loader.params.nbytes` is the size of the weights, and its `ctx.kv_layout` is what the layers cache.
    """
    loader = Loader(NoWeights(), Parameters(torch.device("meta"), dtype, quant_configs), options, ranks)
    with refusals():
        decoder = load_decoder(checkpoint, loader, NoWeights(), whole)
    assert isinstance(decoder, Decoder)
    return decoder
