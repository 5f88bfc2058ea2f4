"""Runs steps on an encoder. Each row is a whole sequence, and leaves nothing in the pool."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from kvbaton.checkpoint.checkpoint import Checkpoint
from kvbaton.cluster.step_costs import StepCosts
from kvbaton.config.settings import WorkerSettings
from kvbaton.errors import StartupError

from ..distributed.collectives import Ranks
from ..kernels.device import choose_dtype, open_device, upload
from ..kvcache.allocator import SPARE_PAGE, pages_for
from ..kvcache.host_pool import HostPool
from ..kvcache.pool import PageFormat, PagePool
from ..kvcache.reshard import PageLayout, ShardSlice
from ..kvcache.sizing import HostBudget, free_bytes, must_fit
from ..kvcache.spec import KVCacheSpec
from ..model_loader.config import parse_config
from ..model_loader.parameters import Parameters
from ..model_loader.safetensors_reader import open_weights
from ..model_loader.sharded_loader import Loader
from ..models.bert import Encoder
from ..protocol.scheduler_output import LogprobsParams, Row, ScheduledLogprobs, SchedulerOutput
from ..protocol.tower import TowerSpec
from ..sampling.logprobs import PendingLogprobs
from ..sampling.output import SamplerOutput, end_step
from ..weights.sleep import SleepMode
from .controls import ModelControls

_PADDING = {"cuda": 2.0, "cpu": 1.2}  # the most that a row is stretched to share a batch


class EncoderRunner:
    """Loads an embedding or reranking model, and runs its steps."""

    step_costs: StepCosts | None = None
    tower: TowerSpec | None = None

    def __init__(self, settings: WorkerSettings, checkpoint: Checkpoint) -> None:
        self.device = device = open_device(settings)
        self._longest = longest = checkpoint.context_length
        self.chunk_tokens = settings.chunk_tokens or max(longest, 8192 if device.type == "cuda" else 2048)
        if self.chunk_tokens < longest:
            raise StartupError(
                f"an encoder computes a text in one step, so --chunk-tokens {self.chunk_tokens} "
                f"must be at least the context length of {longest}"
            )
        if settings.max_adapters:
            raise StartupError("--max-adapters is not supported for an encoder")
        self.kv_spec = KVCacheSpec(settings.page_size)
        self._second_texts = [0] * settings.max_running  # by slot
        self._params = params = Parameters(
            device, choose_dtype(settings, parse_config(checkpoint.config).dtype, device)
        )
        pages = settings.max_running * pages_for(longest + 1, settings.page_size)
        if settings.kv_tokens:
            pages = pages_for(settings.kv_tokens, settings.page_size)
        with must_fit(device, self.chunk_tokens, free_bytes(device)):
            weights = open_weights(checkpoint, device, random=settings.random_weights)
            self._encoder = Encoder(checkpoint, Loader(weights, params))
            self._weights_id = weights.identity()
            self.pool = PagePool(pages, PageFormat(settings.page_size, 128, params.dtype, "nothing"), device)
            if device.type == "cuda":
                self._get_ready()
                self.pool.checksums([SPARE_PAGE])
        sleep_mode = SleepMode(params, self.pool, lambda: None, self._get_ready, Ranks())
        self.fingerprint = self.pool.layout() | {"weights": self._weights_id}
        self.slices, self.depth = list[ShardSlice](), 1
        self.host, self.unsharded = HostPool(self.pool, HostBudget()), PageLayout(self.pool.page_bytes, [])
        self.controls = ModelControls(settings, checkpoint, params, sleep_mode, None, None)

    def launch(self, step: SchedulerOutput, beside: Sequence[list[int]] = ()) -> SamplerOutput:
        if not self._params.on_device:
            raise RuntimeError("a step cannot run while memory is released")
        for new_request in step.new_requests:
            self._second_texts[new_request.slot] = new_request.extras.second_text
        firsts, scores = np.cumsum([0, *(row.size for row in step.rows)]), PendingLogprobs(step.logprobs)
        sizes = [step.rows[each.row].size for each in step.logprobs]
        for owners in _alike(sizes, _PADDING[self.device.type]):
            table = np.zeros((len(owners), 2 + sizes[owners[0]]), np.int64)
            for line, index in zip(table, owners, strict=True):
                at = step.logprobs[index].row
                slot, start, size, samples = step.rows[at]
                assert samples and not start, "an encoder's row must be its whole sequence"
                line[: 2 + size] = size, self._second_texts[slot], *step.tokens[firsts[at] : firsts[at + 1]]
            given = upload(table, self.device)
            scores.add_vectors(owners, self._encoder.forward(given[:, 2:], given[:, 0], given[:, 1]))
        return end_step(self.device, torch.zeros(len(step.rows), dtype=torch.int32), scores, [])

    def _get_ready(self) -> None:
        """Take the memory of the largest step."""
        count = int(_PADDING[self.device.type] * self.chunk_tokens) // self._longest
        rows = [Row(0, 0, self._longest, True)] * count
        scheduled = [
            ScheduledLogprobs(row, 0, [], True, LogprobsParams(states="sum")) for row in range(count)
        ]
        self.launch(
            SchedulerOutput(rows=rows, tokens=[0] * (count * self._longest), logprobs=scheduled)
        ).wait()


def _alike(sizes: list[int], stretch: float) -> Iterator[list[int]]:
    """Indices in groups of similar size, the longest of each first."""
    group: list[int] = []
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        if group and sizes[group[0]] > stretch * sizes[index]:
            yield group
            group = []
        group.append(index)
    if group:
        yield group
