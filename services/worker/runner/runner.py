"""Runs the planner's steps on the model."""

import logging
import time
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvbaton.checkpoint import Checkpoint
from kvbaton.errors import StartupError
from kvbaton.settings import WorkerSettings

from ..batching.step import PENDING, Step
from ..cache.pages import SPARE_PAGE, pages_for
from ..cache.pool import PagePool
from ..models.config import read_config
from ..models.decoder import Decoder
from ..models.loading import load_decoder, survey
from ..models.store import Loader, Store
from ..models.vision import VisionTower
from ..models.weights import open_weights
from . import warmup
from .adapters import Adapters
from .controls import ModelControls
from .device import choose_dtype, open_device
from .encoding import EncoderRunner
from .grammars import Grammars
from .graphs import Graphs, graph_shapes, padded_shape
from .guides import Guides, faults_of
from .inlays import Inlays, Piece
from .inputs import Inputs, Rows, Shape
from .launched import Launched, end_step
from .memory import GIB, free_bytes, must_fit, pool_pages
from .residency import Residency
from .sampler import Sampler
from .scores import Scores

log = logging.getLogger(__name__)


class _Prepared(NamedTuple):
    rows: Rows
    shape: Shape
    draws: np.ndarray
    draws_on_device: Tensor
    adapted: bool
    pieces: list[Piece]


class Runner:
    """Construct it and launch steps on one thread. Any thread may wait for them."""

    def __init__(
        self, settings: WorkerSettings, checkpoint: Checkpoint, only: list[Shape] | None = None
    ) -> None:
        """With `only`, which needs --kv-tokens, a GPU captures these shapes and prepares for nothing else."""
        self._only = only
        self.config = read_config(checkpoint)
        self.device = open_device(settings)
        on_a_cpu = 128 if checkpoint.vision else 512  # a tile takes as long as hundreds of tokens
        self.chunk_tokens = settings.chunk_tokens or (8192 if self.device.type == "cuda" else on_a_cpu)
        self._settings = settings
        self._dtype = choose_dtype(settings, self.config.stored_dtype, self.device)
        self._store = Store(self.device, self._dtype)
        self._grammars = Grammars(checkpoint.folder, self.config.vocabulary, settings.trust_remote_code)
        self._graphs = Graphs()
        free = free_bytes(self.device)
        with must_fit(self.device, self.chunk_tokens, free):
            self._survey(checkpoint, free)
            self._load(checkpoint)
            self._allocate(free)
            if self.device.type == "cuda" and only:
                self._graphs.capture(only, False, self._pad, self._forward)
            elif self.device.type == "cuda":
                self._warm_up()
        residency = Residency(self._store, self.pool, self._graphs.drop, self._get_ready)
        self.controls = ModelControls(
            settings, checkpoint, self._store, residency, self._grammars, self._adapters
        )

    def launch(self, step: Step) -> Launched:
        """Queue a step. On a GPU this does not wait for it, and only a grammar or processor waits for the last."""
        prepared, scores = self._prepare(step), Scores(step.scorings)
        rows = prepared.rows
        if any(scoring.known for scoring in step.scorings):  # graphs keep only each row's last state
            states, starts = self._states(prepared, every=True), (rows.ends - rows.sizes).tolist()
            scores.add_known(states, starts, self.decoder.logits)
            scores.add_states(states, starts, self.decoder.normed)
            states = states.index_select(0, self._inputs.batch(prepared.shape).last[: len(step.rows)])
        elif step.rows:
            states = self._states(prepared)
            scores.add_states(states, None, self.decoder.normed)
        self.pool.copy(step.snapshots)
        if not (self.config.generates and rows.samples.any()):
            return end_step(self.device, torch.zeros(len(step.rows), dtype=torch.int32), scores, [])
        logits, guided = self.decoder.logits(states), self._guides.of(rows)
        steer = partial(self._guides.steer, guided) if guided else None
        tokens = self._sampler.sample(logits, prepared.draws, prepared.draws_on_device, steer)
        scores.add_sampled(logits, tokens)
        launched = end_step(self.device, tokens, scores, faults_of(guided))
        self._guides.expect(guided, launched)
        return launched

    def logits(self, step: Step) -> Tensor:
        """Run a step without sampling. Returns the logits after each row, [rows, vocabulary]."""
        states = self._states(self._prepare(step))
        self.pool.copy(step.snapshots)
        return self.decoder.logits(states)

    def _prepare(self, step: Step) -> _Prepared:
        if not (self._store.on_device and self.pool.tensor.numel()):
            raise RuntimeError("a step cannot run while memory is released")
        self.pool.swap_out(step.swap_out)
        self.pool.swap_in(step.swap_in)
        self.pool.copy(step.restores)
        for seat in step.seats:
            for keeper in (self._sampler, self._guides, self._inlays, self._adapters):
                if keeper:
                    keeper.seat(seat)
        rows, adapted = Rows(step.rows), False
        shape = padded_shape(rows.shape, self._graphs.shapes)
        draws = self._sampler.draws(rows)
        on_device = self._inputs.upload(rows, step.tokens, step.page_writes, draws, shape)
        if self._adapters and (adapted := self._adapters.used_by(rows)):
            self._adapters.upload(rows, shape)
        return _Prepared(rows, shape, draws, on_device, adapted, self._inlays.take(step.rows))

    def _states(self, prepared: _Prepared, *, every: bool = False) -> Tensor:
        rows, shape, _, _, adapted, pieces = prepared
        states = None if every or pieces else self._graphs.replay(shape, adapted)
        if states is None:
            states = self._forward(shape, adapted, pieces, every=every)
        return states if every else states[: rows.shape.rows]

    def _forward(
        self, shape: Shape, adapted: bool, pieces: list[Piece] | None = None, *, every: bool = False
    ) -> Tensor:
        batch = self._inputs.batch(shape)
        sampled = self._sampler.last_tokens.index_select(0, batch.slots)
        x = self.decoder.embed(torch.where(batch.tokens == PENDING, sampled, batch.tokens))
        if pieces:
            self._inlays.lay(pieces, x)
        if adapted and self._adapters and isinstance(self.decoder, Decoder):
            loras, groups = self._adapters.loras, self._adapters.groups(shape)
            return self.decoder.forward_adapted(x, batch, loras, groups, every=every)
        return self.decoder.forward(x, batch, every=every)

    def _survey(self, checkpoint: Checkpoint, free: int) -> None:
        """Refuse what cannot work, before any weight is read."""
        settings, self._adaptable = self._settings, None
        if checkpoint.native:
            decoder, loader = survey(checkpoint, settings.page_size, self._dtype)
            self._adaptable = decoder.adaptable() if settings.max_adapters else None
            if (needed := loader.store.nbytes) > free:
                raise StartupError(
                    f"the weights need {needed / GIB:.1f} GiB as {self._dtype}, "
                    f"and {self.device} has {free / GIB:.1f} GiB free"
                )
        if settings.max_adapters and not self._adaptable:
            raise StartupError(
                f"--max-adapters is not supported for a model of type {checkpoint.config['model_type']}"
            )

    def _load(self, checkpoint: Checkpoint) -> None:
        began = time.monotonic()
        log.info("loading the weights to %s as %s", self.device, self._dtype)
        weights = open_weights(checkpoint, self.device, random=self._settings.random_weights)
        loader = Loader(weights, self._store, self._settings.page_size)
        self.decoder, self.storage = load_decoder(checkpoint, loader), loader.storage
        self._inlays = Inlays(VisionTower(checkpoint, loader) if checkpoint.vision else None)
        self.weights_id = weights.identity()
        torch.cuda.empty_cache()  # or a small tensor could pin a large block when the weights are released
        log.info("loaded %.1f GiB of weights in %.1f s", self._store.nbytes / GIB, time.monotonic() - began)

    def _allocate(self, free: int) -> None:
        settings, config, device = self._settings, self.config, self.device
        slots, pages_per_slot = settings.max_running, pages_for(config.context_length, settings.page_size)
        # Padding to a graph's shape less than doubles a step, above the smallest shape.
        most_tokens = 2 * self.chunk_tokens + 16
        self.footprint = footprint = self.storage.footprint
        lanes = footprint.state_lane + bool(footprint.state_pages)
        self._inputs = Inputs(slots, max(pages_per_slot, footprint.state_pages), most_tokens, device, lanes)
        self._sampler = Sampler(slots + 1, config.vocabulary, device)
        self._guides = Guides(self._grammars, config.vocabulary, device)
        self._adapters = None
        if self._adaptable:
            self._adapters = Adapters(
                settings.max_adapters,
                settings.max_adapter_rank,
                self._adaptable,
                self._store,
                slots + 1,
                most_tokens,
            )
        page = self.storage.format
        if device.type == "cuda" and not self._only:
            log.info("compiling kernels and measuring the largest step")
            self.pool = self.storage.pool = PagePool(0, page, device)
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            for step in warmup.largest_steps(self._bounds()):
                self.launch(step).wait()
            torch.cuda.empty_cache()
        pages = pool_pages(settings, footprint, config.context_length, page.nbytes, device, free)
        self.pool = self.storage.pool = PagePool(pages, page, device, int(settings.swap_gib * GIB))
        log.info(
            "the pool holds %d pages of %d tokens in %.1f GiB", pages, page.tokens, pages * page.nbytes / GIB
        )

    def _warm_up(self) -> None:
        began = time.monotonic()
        self._get_ready()
        for step in warmup.varied_steps(self._bounds()):
            self.launch(step).wait()
        self._guides.warm_up(self._dtype)
        self.pool.checksums([SPARE_PAGE])
        if self.footprint.has_tail:
            self.pool.copy([(SPARE_PAGE, SPARE_PAGE)])
        self.pool.write([SPARE_PAGE], self.pool.read([SPARE_PAGE]))
        log.info("warmed up in %.1f s", time.monotonic() - began)

    def _get_ready(self) -> None:
        """On a GPU: capture the graphs, and take the memory of the largest step."""
        if self._settings.cuda_graphs and self.decoder.capturable:
            shapes, adapters = (
                graph_shapes(self._settings.max_running, self.chunk_tokens),
                bool(self._adapters),
            )
            log.info("capturing %d CUDA graphs", len(shapes) * (1 + adapters))
            self._graphs.capture(shapes, adapters, self._pad, self._forward)
            torch.cuda.empty_cache()  # what the capture's stream has cached is of no use to steps
        for step in warmup.largest_steps(self._bounds()):
            self.launch(step).wait()

    def _bounds(self) -> warmup.Bounds:
        config, tokens = self.config, self.chunk_tokens
        return warmup.Bounds(
            slot=self._inputs.spare_slot,
            rows=self._settings.max_running,
            tokens=tokens,
            context_length=config.context_length,
            generates=config.generates,
            adapters=bool(self._adapters),
            inlays=self._inlays.sample_tiles(min(tokens, config.context_length)),
        )

    def _pad(self, shape: Shape) -> None:
        rows = Rows([])
        self._inputs.upload(rows, [], [], self._sampler.draws(rows), shape)
        if self._adapters:
            self._adapters.upload(rows, shape)


def open_runner(settings: WorkerSettings, checkpoint: Checkpoint) -> Runner | EncoderRunner:
    if settings.page_size.bit_count() != 1:
        raise StartupError(f"--page-size must be a power of two, not {settings.page_size}")
    return (EncoderRunner if checkpoint.encoder else Runner)(settings, checkpoint)
