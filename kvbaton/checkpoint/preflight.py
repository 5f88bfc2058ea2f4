"""Checks a model from its small files alone, for `kvbaton check` and before a download. Needs no torch."""

from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import NamedTuple, TypeVar

from kvbaton.config.settings import ModelSettings

from .checkpoint import Checkpoint, fetch_weights, open_checkpoint
from .weight_files import is_downloaded

S = TypeVar("S", bound=ModelSettings)


class WorkerReport(NamedTuple):
    """What a worker with given settings would hold. Sizes are of its fullest rank."""

    backends: dict[str, str]  # as `kvbaton status` shows them
    held_as: str  # the weights' format
    weight_bytes: int
    step_bytes: int  # an estimate of what else it needs on a GPU, beside the KV pool
    token_bytes: float  # of KV
    request_bytes: int  # of sliding windows and recurrent state, for each request
    kv_tokens: int | None  # in one DP rank's pool; 0 if it does not fit, and None if the model keeps no KV


def open_checked(settings: S, check: Callable[[S, Checkpoint], object], *, weights: bool) -> Checkpoint:
    """As `open_checkpoint`, but `check` may refuse the model before its weights are downloaded.

    It runs in a process of its own, since it imports torch. Weights that are here already need no such check:
    a worker makes the same one before it reads them.
    """
    checkpoint = open_checkpoint(settings, weights=False)
    if not weights:
        return checkpoint
    if checkpoint.commit and not is_downloaded(checkpoint.folder, checkpoint.config):
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            process.submit(check, settings, checkpoint).result()
    fetch_weights(settings.model, checkpoint)
    return checkpoint
