"""Takes one of the planner's steps through this rank's layers, and samples its tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..batching.step import PENDING, Fault, Step
from ..failures import log_failure
from ..kernels.operands import Batch
from ..models.decoder import Adapting, Decoder, Model
from ..models.storage import Storage
from ..ranks.collectives import Ranks
from . import guesses
from .adapters import Adapters
from .drafter import Drafter
from .graphs import Graphs, padded_shape
from .guides import Guides, faults_of
from .inlays import Inlays, Piece
from .inputs import Inputs, Rows, Shape
from .launched import Launched, end_step
from .sampler import Sampler
from .scores import Scores


@dataclass(slots=True)
class _Prepared:
    step: Step
    rows: Rows
    shape: Shape
    draws: np.ndarray
    draws_on_device: Tensor
    adapted: bool
    pieces: list[Piece]
    faults: list[Fault]

    @property
    def every(self) -> bool:
        """Whether it needs the states of all tokens. Graphs keep only each row's last."""
        return any(scoring.known for scoring in self.step.scorings)


@dataclass(slots=True)
class _Halted:
    """A step that has stopped between two layers. Others run meanwhile, so it has copies of its inputs."""

    prepared: _Prepared
    x: Tensor
    batch: Batch
    adapting: Adapting | None
    tapped: Tensor | None


@dataclass
class Steps:
    decoder: Model
    storage: Storage
    ranks: Ranks
    inputs: Inputs
    sampler: Sampler
    guides: Guides
    inlays: Inlays
    adapters: Adapters | None
    drafter: Drafter | None
    graphs: Graphs
    arriving: Tensor | None  # [tokens, hidden], for the states of the stage before
    generates: bool
    _halted: _Halted | None = None

    def launch(self, step: Step, beside: Sequence[list[int]]) -> Launched:
        """`beside` has the sizes of the rows in the other replicas' steps."""
        masks = self.guides.masks
        if (step.mask_asks or masks.asked) and self.ranks.last_stage:
            masks.ask(step.mask_asks)
        if step.layers:
            launched = self._launch_layers(step, step.layers)
        else:
            prepared = self._prepare(step, beside)
            launched = self._finish(prepared, self._states(prepared))
        if masks.asked:
            return launched.noting(masks.answers(idle=not (step.rows or step.layers or any(beside))))
        return launched

    def logits(self, step: Step, beside: Sequence[list[int]]) -> Tensor | None:
        """Run a step without sampling. The last stage returns the logits after each row, [rows, vocabulary]."""
        states = self._states(self._prepare(step, beside))
        self.storage.pool.copy(step.snapshots)
        if states is None or not (step.rows and self.ranks.last_stage):
            return None
        return self.decoder.logits(states[: len(step.rows)])

    def capture(self, shapes: list[Shape], adapted: bool) -> None:
        self.graphs.capture(shapes, adapted, self._pad, self._forward)
        if self.drafter:
            self.drafter.capture(shapes, self._pad)

    def drop_graphs(self) -> None:
        self.graphs.drop()
        if self.drafter:
            self.drafter.drop_graphs()

    def _prepare(self, step: Step, beside: Sequence[list[int]]) -> _Prepared:
        pool = self.storage.pool
        pool.swap_out(step.swap_out)
        pool.swap_in(step.swap_in)
        pool.copy(step.restores)
        faults = self._seat(step) if step.seats else []
        rows, adapted = Rows(step.rows), False
        shape = Shape(*map(max, rows.shape, *map(Shape.of, beside))) if beside else rows.shape
        shape = padded_shape(shape, self.graphs.shapes) if shape.tokens else shape
        draws = self.sampler.draws(rows)
        on_device = self.inputs.upload(rows, step.tokens, step.page_writes, draws, shape)
        if self.drafter and step.chained:
            lags = self.drafter.catch_up(rows, shape)
            self.sampler.move_back(rows, draws, on_device, lags, self.drafter.guesses)
        if self.adapters and (adapted := self.adapters.used_by(rows)):
            self.adapters.upload(rows, shape)
        pieces = self.inlays.take(step.rows)
        pieces = pieces if self.ranks.first_stage else []
        return _Prepared(step, rows, shape, draws, on_device, adapted, pieces, faults)

    def _seat(self, step: Step) -> list[Fault]:
        faults = []
        for seat in step.seats:
            for keeper in (self.sampler, self.guides, self.inlays, self.adapters, self.drafter):
                try:
                    if keeper:
                        keeper.seat(seat)
                except Exception as error:
                    problem = log_failure("seating a sequence", error)
                    rows = (index for index, row in enumerate(step.rows) if row.slot == seat.slot)
                    faults += [Fault(row, "", problem) for row in rows]
        return faults

    def _states(self, prepared: _Prepared) -> Tensor | None:
        shape, every, ranks = prepared.shape, prepared.every, self.ranks
        if not shape.tokens:
            return None
        tapped = [self.drafter.tapped[: shape.tokens]] if self.drafter and ranks.sizes.pp > 1 else []
        if self.drafter and prepared.step.guesses:
            self.drafter.guess(shape)
        if self.arriving is not None:
            for each in (self.arriving[: shape.tokens], *tapped):
                ranks.take_over(each)
        states = None if every or prepared.pieces else self.graphs.replay(shape, prepared.adapted)
        if states is None:
            states = self._forward(shape, prepared.adapted, prepared, every=every)
        for each in () if ranks.last_stage else (states, *tapped):
            ranks.pass_on(each)
        return states

    def _forward(
        self, shape: Shape, adapted: bool, prepared: _Prepared | None = None, *, every: bool = False
    ) -> Tensor:
        batch = self.inputs.batch(shape)
        x = self._embed(batch, prepared) if self.arriving is None else self.arriving[: shape.tokens]
        if not isinstance(self.decoder, Decoder):
            return self.decoder.forward(x, batch, every=every)
        tapped = self.drafter.tapped[: shape.tokens] if self.drafter else None
        return self.decoder.forward(
            x, batch, every=every, adapting=self._adapting(shape, adapted), tapped=tapped
        )

    def _embed(self, batch: Batch, prepared: _Prepared | None) -> Tensor:
        sampled = self.sampler.last_tokens.index_select(0, batch.slots)
        x = self.decoder.embed(torch.where(batch.tokens == PENDING, sampled, batch.tokens))
        if prepared and prepared.pieces:
            if self.ranks.sizes.shards == 1:
                prepared.faults += self.inlays.lay_or_blame(prepared.pieces, x)
            else:  # only one rank's faults are heard, and another's must not pass for an answer
                self.inlays.lay(prepared.pieces, x)
        return x

    def _adapting(self, shape: Shape, adapted: bool) -> Adapting | None:
        return (
            Adapting(self.adapters.loras, self.adapters.groups(shape)) if adapted and self.adapters else None
        )

    def _launch_layers(self, step: Step, layers: range) -> Launched:
        assert isinstance(self.decoder, Decoder)
        if layers.start == 0:
            prepared = self._prepare(step, [])
            prepared.draws_on_device, shape = prepared.draws_on_device.clone(), prepared.shape
            batch = self.inputs.batch(shape, copy=True)
            if adapting := self._adapting(shape, prepared.adapted):
                groups = adapting.groups
                groups = replace(groups, places=groups.places.clone(), order=groups.order.clone())
                adapting = adapting._replace(groups=groups)
            tapped = torch.empty_like(self.drafter.tapped[: shape.tokens]) if self.drafter else None
            self._halted = _Halted(prepared, self._embed(batch, prepared), batch, adapting, tapped)
        halted = self._halted
        assert halted
        halted.x = self.decoder.forward(
            halted.x,
            halted.batch,
            every=halted.prepared.every,
            layers=layers,
            adapting=halted.adapting,
            tapped=halted.tapped,
        )
        if layers.stop < self.decoder.depth:
            return self._without_tokens(0, Scores([]))
        self._halted = None
        return self._finish(halted.prepared, halted.x, halted)

    def _finish(self, prepared: _Prepared, states: Tensor | None, halted: _Halted | None = None) -> Launched:
        step, rows, decoder = prepared.step, prepared.rows, self.decoder
        if states is None or not (step.rows and self.ranks.last_stage):
            self.storage.pool.copy(step.snapshots)
            return self._without_tokens(0, Scores([]))
        scores = Scores(step.scorings)
        if prepared.every:
            starts = (rows.ends - rows.sizes).tolist()
            scores.add_known(states, starts, decoder.logits)
            scores.add_states(states, starts, decoder.normed)
            batch = halted.batch if halted else self.inputs.batch(prepared.shape)
            states = states.index_select(0, batch.last[: len(step.rows)])
        else:
            states = states[: len(step.rows)]
            scores.add_states(states, None, decoder.normed)
        tokens = kept = None
        if self.generates and rows.samples.any():
            launched, tokens, kept = self._sample(prepared, decoder.logits(states), scores)
        if self.drafter:
            own = (halted.batch, halted.tapped) if halted and halted.tapped is not None else None
            self.drafter.follow(rows, prepared.shape, tokens, kept, own)
        self.storage.pool.copy(step.snapshots)
        if tokens is None:
            launched = self._without_tokens(len(step.rows), scores)
        elif self.drafter or step.snapshots:
            # Pages are lent and freed once a step has ended, so it ends after all that writes them.
            launched = launched.extended()
        if prepared.faults or scores.faults:
            return launched.noting([*prepared.faults, *scores.faults.values()])
        return launched

    def _sample(
        self, prepared: _Prepared, logits: Tensor, scores: Scores
    ) -> tuple[Launched, Tensor, Tensor | None]:
        """Also returns each row's token, and after guesses, whether the row counts. Both are on the device."""
        rows, draws, on_device = prepared.rows, prepared.draws, prepared.draws_on_device
        guided = self.guides.of(rows.sampling_slots())
        fed = self.inputs.batch(prepared.shape).tokens[: len(logits)] if prepared.step.guesses else None
        in_turn = fed is not None and bool(draws["penalised"].any() or self.guides.any_follows(guided))
        if fed is not None and in_turn:
            tokens, faults = guesses.sample_in_turn(
                self.sampler, self.guides, rows, fed, logits, draws, on_device
            )
        else:
            steer = partial(self.guides.steer, guided) if guided else None
            tokens, faults = self.sampler.sample(logits, draws, on_device, steer), faults_of(guided)
        if guided:  # an operator's processor need not give the same on every rank
            self.ranks.follow_first_column(tokens)
            self.ranks.follow_first_column(self.sampler.last_tokens)
        scores.add_sampled(logits, tokens)
        kept = None if fed is None else guesses.kept_rows(rows, fed, tokens)
        launched = end_step(logits.device, guesses.marked(tokens, kept), scores, faults)
        if not in_turn:
            self.guides.expect(guided, launched)
        return launched, tokens, kept

    def _without_tokens(self, rows: int, scores: Scores) -> Launched:
        return end_step(self.inputs.device, torch.zeros(rows, dtype=torch.int32), scores, [])

    def _pad(self, shape: Shape) -> None:
        rows = Rows([])
        self.inputs.upload(rows, [], [], self.sampler.draws(rows), shape)
        if self.adapters:
            self.adapters.upload(rows, shape)
