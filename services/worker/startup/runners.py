"""What the worker needs of a runner, and the choice between the decoder's and the encoder's."""

from collections.abc import Sequence
from typing import Protocol

import torch

from kvbaton.checkpoint.checkpoint import Checkpoint
from kvbaton.cluster.step_costs import StepCosts
from kvbaton.config.settings import WorkerSettings

from ..distributed.collectives import Ranks
from ..kvcache.host_pool import HostPool
from ..kvcache.pool import PagePool
from ..kvcache.reshard import PageLayout, ShardSlice
from ..kvcache.spec import KVCacheSpec
from ..protocol.scheduler_output import SchedulerOutput
from ..protocol.tower import TowerSpec
from ..runner.controls import ModelControls
from ..runner.pooling_runner import EncoderRunner
from ..sampling.output import SamplerOutput
from .builder import DecoderRunner


class Runner(Protocol):
    """One rank's loaded model."""

    device: torch.device
    chunk_tokens: int  # the most tokens in a step
    step_costs: StepCosts | None  # of a decoder
    tower: TowerSpec | None  # if it takes images
    depth: int  # the layers between which a layer-wise prefill can pause
    kv_spec: KVCacheSpec
    pool: PagePool
    host: HostPool
    unsharded: PageLayout  # as a storage holds pages, whatever the ranks
    slices: list[ShardSlice]  # where this rank's shards of the KV cache lie in a page
    fingerprint: dict[str, str]  # what a peer must share to exchange pages with it
    controls: ModelControls

    def launch(self, step: SchedulerOutput, beside: Sequence[list[int]] = ()) -> SamplerOutput:
        """Queue a step. `beside` has the sizes of the rows in the other DP ranks' steps."""


def open_runner(settings: WorkerSettings, checkpoint: Checkpoint, ranks: Ranks | None = None) -> Runner:
    if checkpoint.encoder:
        return EncoderRunner(settings, checkpoint)
    return DecoderRunner(settings, checkpoint, ranks=ranks)
