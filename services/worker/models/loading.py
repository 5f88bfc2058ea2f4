"""Builds a checkpoint's decoder: from its family's blocks, or else from its `transformers` class."""

from importlib import import_module

import torch

from kvbaton.checkpoint import Checkpoint

from .config import refusals
from .decoder import Decoder, Model
from .families import family_of
from .store import Loader, Store
from .weights import NoWeights


def load_decoder(checkpoint: Checkpoint, loader: Loader) -> Model:
    """This also arranges `loader.storage`."""
    source = family_of(checkpoint) if checkpoint.native else import_module(".fallback", __package__)
    decoder = source.load(checkpoint, loader)
    loader.storage.arrange(keeps_all=checkpoint.keeps_all or not checkpoint.native)
    return decoder


def survey(checkpoint: Checkpoint, page_size: int, dtype: torch.dtype) -> tuple[Decoder, Loader]:
    """Build a native decoder without memory or weights, which checks its whole config.

    The loader's `store.nbytes` is the size of the weights, and its `storage` is what the layers keep.
    """
    loader = Loader(NoWeights(), Store(torch.device("meta"), dtype), page_size)
    with refusals():
        decoder = load_decoder(checkpoint, loader)
    assert isinstance(decoder, Decoder)
    return decoder, loader
