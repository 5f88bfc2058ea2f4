"""Builds a checkpoint's decoder: from its family's blocks, or else from its `transformers` class."""

from importlib import import_module

import torch

from kvbaton.checkpoint.checkpoint import Checkpoint

from ..distributed.collectives import Ranks
from ..kvcache.spec import KVCacheSpec
from ..model_loader.config import refusals
from ..model_loader.parameters import Parameters
from ..model_loader.safetensors_reader import NoWeights, Weights
from ..model_loader.sharded_loader import WIDE, Loader, QuantConfig
from .decoder import Decoder, Model
from .eagle import Eagle
from .families import family_of


def load_decoder(
    checkpoint: Checkpoint, loader: Loader, draft: Weights | None = None, whole: KVCacheSpec | None = None
) -> Model:
    """This also arranges `loader.storage`. One of several ranks needs the `whole` model's footprint."""
    source = family_of(checkpoint) if checkpoint.native else import_module(".fallback", __package__)
    decoder = source.load(checkpoint, loader)
    if checkpoint.draft and draft:
        decoder.draft = Eagle(checkpoint.draft, loader.beside(draft), decoder.parts)
    loader.storage.arrange(keeps_all=checkpoint.keeps_all or not checkpoint.native, whole=whole)
    return decoder


def survey(
    checkpoint: Checkpoint,
    page_size: int,
    dtype: torch.dtype,
    ranks: Ranks | None = None,
    whole: KVCacheSpec | None = None,
    quant_config: QuantConfig = WIDE,
) -> tuple[Decoder, Loader]:
    """Build a native decoder without memory or weights, which checks its whole config.

    The loader's `store.nbytes` is the size of the weights, and its `storage` is what the layers keep.
    """
    loader = Loader(NoWeights(), Parameters(torch.device("meta"), dtype), page_size, ranks, quant_config)
    with refusals():
        decoder = load_decoder(checkpoint, loader, NoWeights(), whole)
    assert isinstance(decoder, Decoder)
    return decoder, loader
