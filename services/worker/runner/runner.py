"""Runs the planner's steps on the model."""

import logging
import math
import time
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvbaton.checkpoint import Checkpoint
from kvbaton.errors import StartupError
from kvbaton.settings import WorkerSettings

from ..batching.step import PENDING, Score, Step
from ..cache.pages import SPARE_PAGE, pages_for
from ..cache.pool import PagePool
from ..models.config import read_config
from ..models.decoder import Decoder
from ..models.weights import RandomWeights, StoredWeights, Weights
from . import warmup
from .device import choose_dtype, open_device
from .graphs import Graphs, graph_shapes, padded_shape
from .inputs import Inputs, Rows, Shape
from .memory import GIB, free_bytes, pool_pages
from .sampler import Sampler
from .scores import Scores

log = logging.getLogger(__name__)


class Launched(NamedTuple):
    tokens: Tensor  # [rows], on the host
    done: torch.cuda.Event | None
    pending_scores: Scores

    def wait(self) -> list[int]:
        """Sleep until the step has finished. Returns a token for each row."""
        if self.done:
            self.done.synchronize()
        return self.tokens.tolist()

    def scores(self) -> list[list[Score]]:
        """After `wait`: the scores for each of the step's scorings."""
        return self.pending_scores.read()


class Runner:
    """Construct it and launch steps on one thread. Any thread may wait for them."""

    def __init__(self, settings: WorkerSettings, checkpoint: Checkpoint) -> None:
        if settings.page_size.bit_count() != 1:
            raise StartupError(f"--page-size must be a power of two, not {settings.page_size}")
        self.config = read_config(checkpoint)
        self.device = open_device(settings)
        self.chunk_tokens = settings.chunk_tokens or (8192 if self.device.type == "cuda" else 512)
        self._dtype = choose_dtype(settings, self.config, self.device)
        self._graphs = Graphs()
        free = free_bytes(self.device)
        try:
            self._load(settings, checkpoint, free)
            self._allocate(settings, free)
            if self.device.type == "cuda":
                self._warm_up(settings)
        except torch.OutOfMemoryError:
            raise StartupError(
                f"the weights, the pool and a step of {self.chunk_tokens} tokens do not fit in the "
                f"{free / GIB:.1f} GiB free on {self.device}; "
                "lower --kv-tokens, --memory-fraction or --chunk-tokens"
            ) from None

    def launch(self, step: Step) -> Launched:
        """Queue a step. On a GPU this does not wait for it, nor for the one before."""
        rows, shape, draws, draws_on_device = self._prepare(step)
        scores, states = Scores(step.scorings), None
        if any(scoring.known for scoring in step.scorings):  # graphs keep only each row's last state
            states = self._forward(shape, every=True)
            scores.add_known(states, (rows.ends - rows.sizes).tolist(), self._decoder.logits)
            states = states.index_select(0, self._inputs.batch(shape).last[: len(step.rows)])
        elif step.rows:
            states = self._states(rows, shape)
        if states is not None and rows.samples.any():
            logits = self._decoder.logits(states)
            tokens = self._sampler.sample(logits, draws, draws_on_device)
            scores.add_sampled(logits, tokens)
        else:
            tokens = torch.zeros(len(step.rows), dtype=torch.int32)
        if self.device.type == "cpu":
            return Launched(tokens, None, scores)
        launched = Launched(tokens.to("cpu", non_blocking=True), torch.cuda.Event(blocking=True), scores)
        torch.cuda.current_stream().record_event(launched.done)
        return launched

    def logits(self, step: Step) -> Tensor:
        """Run a step without sampling. Returns the logits after each row, [rows, vocabulary]."""
        rows, shape, _, _ = self._prepare(step)
        return self._decoder.logits(self._states(rows, shape))

    def _prepare(self, step: Step) -> tuple[Rows, Shape, np.ndarray, Tensor]:
        self.pool.swap_out(step.swap_out)
        self.pool.swap_in(step.swap_in)
        for seat in step.seats:
            self._sampler.seat(seat)
        rows = Rows(step.rows)
        shape = padded_shape(rows.shape, self._graphs.shapes)
        draws = self._sampler.draws(rows)
        return rows, shape, draws, self._inputs.upload(rows, step.tokens, step.page_writes, draws, shape)

    def _states(self, rows: Rows, shape: Shape) -> Tensor:
        states = self._graphs.replay(shape)
        return (self._forward(shape) if states is None else states)[: rows.shape.rows]

    def _forward(self, shape: Shape, *, every: bool = False) -> Tensor:
        batch = self._inputs.batch(shape)
        sampled = self._sampler.last_tokens.index_select(0, batch.slots)
        tokens = torch.where(batch.tokens == PENDING, sampled, batch.tokens)
        return self._decoder.forward(tokens, batch, self.pool.tensor, every=every)

    def _load(self, settings: WorkerSettings, checkpoint: Checkpoint, free: int) -> None:
        config, began = self.config, time.monotonic()
        if (needed := config.matrix_elements() * self._dtype.itemsize) > free:
            raise StartupError(
                f"the weights need {needed / GIB:.1f} GiB as {self._dtype}, "
                f"and {self.device} has {free / GIB:.1f} GiB free"
            )
        log.info("loading %.1f GiB of weights to %s as %s", needed / GIB, self.device, self._dtype)
        weights: Weights = (
            RandomWeights(self.device) if settings.random_weights else StoredWeights(checkpoint)
        )
        self._decoder = Decoder(config, weights, self.device, self._dtype)
        self.weights_id = weights.identity()
        log.info("loaded the weights in %.1f s", time.monotonic() - began)

    def _allocate(self, settings: WorkerSettings, free: int) -> None:
        config, device, slots = self.config, self.device, settings.max_running
        pages_per_slot = pages_for(config.context_length, settings.page_size)
        # Padding to a graph's shape less than doubles a step, above the smallest shape.
        self._inputs = Inputs(slots, pages_per_slot, 2 * self.chunk_tokens + 16, device)
        self._sampler = Sampler(slots + 1, config.vocabulary, device)
        page_shape = (config.kv_heads, config.layers, 2, settings.page_size, config.head_dim)
        if device.type == "cuda":
            log.info("compiling kernels and measuring the largest step")
            self.pool = PagePool(0, page_shape, self._dtype, device)
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            for step in warmup.largest_steps(*self._limits(settings)):
                self.launch(step).wait()
            torch.cuda.empty_cache()
        page_bytes = math.prod(page_shape) * self._dtype.itemsize
        pages = pool_pages(settings, config.context_length, page_bytes, device, free)
        self.pool = PagePool(pages, page_shape, self._dtype, device, int(settings.swap_gib * GIB))
        log.info("the pool holds %d tokens in %.1f GiB", pages * settings.page_size, pages * page_bytes / GIB)

    def _warm_up(self, settings: WorkerSettings) -> None:
        began, limits = time.monotonic(), self._limits(settings)
        if settings.cuda_graphs:
            shapes = graph_shapes(settings.max_running, self.chunk_tokens)
            log.info("capturing %d CUDA graphs", len(shapes))
            self._graphs.capture(shapes, self._pad, self._forward)
            torch.cuda.empty_cache()  # what the capture's stream has cached is of no use to steps
        for step in (*warmup.largest_steps(*limits), *warmup.varied_steps(*limits)):
            self.launch(step).wait()
        self.pool.checksums([SPARE_PAGE])
        self.pool.write([SPARE_PAGE], self.pool.read([SPARE_PAGE]))
        log.info("warmed up in %.1f s", time.monotonic() - began)

    def _limits(self, settings: WorkerSettings) -> tuple[int, int, int, int]:
        return self._inputs.spare_slot, settings.max_running, self.chunk_tokens, self.config.context_length

    def _pad(self, shape: Shape) -> None:
        rows = Rows([])
        self._inputs.upload(rows, [], [], self._sampler.draws(rows), shape)
