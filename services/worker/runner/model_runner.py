"""Takes one of the planner's steps through this rank's layers, and samples its tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..distributed.collectives import Ranks
from ..forward.cuda_graphs import CudaGraphs, padded_shape
from ..forward.input_batch import BatchShape, Inputs, Rows
from ..kernels.operands import Batch
from ..kvcache.layout import KVLayout
from ..lora.slots import LoraSlots
from ..models.decoder import Adapting, Decoder, Model
from ..multimodal.embeddings import MultimodalEmbeddings, Placeholder
from ..protocol.failures import log_failure
from ..protocol.scheduler_output import PENDING, Fault, SchedulerOutput
from ..sampling.logprobs import PendingLogprobs
from ..sampling.output import SamplerOutput, end_step
from ..sampling.pipeline import LogitsPipeline, faults_of, reading_output
from ..sampling.sampler import Sampler
from ..speculative import verify
from ..speculative.eagle_proposer import EagleProposer


@dataclass(slots=True)
class _Prepared:
    step: SchedulerOutput
    rows: Rows
    shape: BatchShape
    draws: np.ndarray
    draws_on_device: Tensor
    adapted: bool
    pieces: list[Placeholder]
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
class ModelRunner:
    decoder: Model
    storage: KVLayout
    ranks: Ranks
    inputs: Inputs
    sampler: Sampler
    logits_pipeline: LogitsPipeline
    mm_inputs: MultimodalEmbeddings
    adapters: LoraSlots | None
    proposer: EagleProposer | None
    graphs: CudaGraphs
    arriving: Tensor | None  # [tokens, hidden], for the states of the stage before
    generates: bool
    _halted: _Halted | None = None

    def launch(self, step: SchedulerOutput, beside: Sequence[list[int]]) -> SamplerOutput:
        """`beside` has the sizes of the rows in the other replicas' steps."""
        masks = self.logits_pipeline.grammar_masks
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

    def logits(self, step: SchedulerOutput, beside: Sequence[list[int]]) -> Tensor | None:
        """Run a step without sampling. The last stage returns the logits after each row, [rows, vocabulary]."""
        states = self._states(self._prepare(step, beside))
        self.storage.pool.copy(step.snapshots)
        if states is None or not (step.rows and self.ranks.last_stage):
            return None
        return self.decoder.logits(states[: len(step.rows)])

    def capture(self, shapes: list[BatchShape], adapted: bool) -> None:
        self.graphs.capture(shapes, adapted, self._pad, self._forward)
        if self.proposer:
            self.proposer.capture(shapes, self._pad)

    def drop_graphs(self) -> None:
        self.graphs.drop()
        if self.proposer:
            self.proposer.drop_graphs()

    def _prepare(self, step: SchedulerOutput, beside: Sequence[list[int]]) -> _Prepared:
        pool = self.storage.pool
        pool.swap_out(step.swap_out)
        pool.swap_in(step.swap_in)
        pool.copy(step.restores)
        faults = self._new_request(step) if step.new_requests else []
        rows, adapted = Rows(step.rows), False
        shape = BatchShape(*map(max, rows.shape, *map(BatchShape.of, beside))) if beside else rows.shape
        shape = padded_shape(shape, self.graphs.shapes) if shape.tokens else shape
        draws = self.sampler.draws(rows)
        on_device = self.inputs.upload(rows, step.tokens, step.page_writes, draws, shape)
        if self.proposer and step.chained:
            lags = self.proposer.catch_up(rows, shape)
            self.sampler.move_back(rows, draws, on_device, lags, self.proposer.guesses)
        if self.adapters and (adapted := self.adapters.used_by(rows)):
            self.adapters.upload(rows, shape)
        pieces = self.mm_inputs.take(step.rows)
        pieces = pieces if self.ranks.first_stage else []
        return _Prepared(step, rows, shape, draws, on_device, adapted, pieces, faults)

    def _new_request(self, step: SchedulerOutput) -> list[Fault]:
        faults = []
        for new_request in step.new_requests:
            for keeper in (self.sampler, self.logits_pipeline, self.mm_inputs, self.adapters, self.proposer):
                try:
                    if keeper:
                        keeper.add_request(new_request)
                except Exception as error:
                    problem = log_failure("seating a sequence", error)
                    rows = (index for index, row in enumerate(step.rows) if row.slot == new_request.slot)
                    faults += [Fault(row, "", problem) for row in rows]
        return faults

    def _states(self, prepared: _Prepared) -> Tensor | None:
        shape, every, ranks = prepared.shape, prepared.every, self.ranks
        if not shape.tokens:
            return None
        tapped = [self.proposer.tapped[: shape.tokens]] if self.proposer and ranks.sizes.pp > 1 else []
        if self.proposer and prepared.step.guesses:
            self.proposer.guess(shape)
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
        self, shape: BatchShape, adapted: bool, prepared: _Prepared | None = None, *, every: bool = False
    ) -> Tensor:
        batch = self.inputs.batch(shape)
        x = self._embed(batch, prepared) if self.arriving is None else self.arriving[: shape.tokens]
        if not isinstance(self.decoder, Decoder):
            return self.decoder.forward(x, batch, every=every)
        tapped = self.proposer.tapped[: shape.tokens] if self.proposer else None
        return self.decoder.forward(
            x, batch, every=every, adapting=self._adapting(shape, adapted), tapped=tapped
        )

    def _embed(self, batch: Batch, prepared: _Prepared | None) -> Tensor:
        sampled = self.sampler.last_tokens.index_select(0, batch.slots)
        x = self.decoder.embed(torch.where(batch.tokens == PENDING, sampled, batch.tokens))
        if prepared and prepared.pieces:
            if self.ranks.sizes.shards == 1:
                prepared.faults += self.mm_inputs.lay_or_blame(prepared.pieces, x)
            else:  # only one rank's faults are heard, and another's must not pass for an answer
                self.mm_inputs.lay(prepared.pieces, x)
        return x

    def _adapting(self, shape: BatchShape, adapted: bool) -> Adapting | None:
        return (
            Adapting(self.adapters.loras, self.adapters.groups(shape)) if adapted and self.adapters else None
        )

    def _launch_layers(self, step: SchedulerOutput, layers: range) -> SamplerOutput:
        assert isinstance(self.decoder, Decoder)
        if layers.start == 0:
            prepared = self._prepare(step, [])
            prepared.draws_on_device, shape = prepared.draws_on_device.clone(), prepared.shape
            batch = self.inputs.batch(shape, copy=True)
            if adapting := self._adapting(shape, prepared.adapted):
                groups = adapting.groups
                groups = replace(groups, places=groups.places.clone(), order=groups.order.clone())
                adapting = adapting._replace(groups=groups)
            tapped = torch.empty_like(self.proposer.tapped[: shape.tokens]) if self.proposer else None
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
            return self._without_tokens(0, PendingLogprobs([]))
        self._halted = None
        return self._finish(halted.prepared, halted.x, halted)

    def _finish(
        self, prepared: _Prepared, states: Tensor | None, halted: _Halted | None = None
    ) -> SamplerOutput:
        step, rows, decoder = prepared.step, prepared.rows, self.decoder
        if states is None or not (step.rows and self.ranks.last_stage):
            self.storage.pool.copy(step.snapshots)
            return self._without_tokens(0, PendingLogprobs([]))
        scores = PendingLogprobs(step.scorings)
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
        if self.proposer:
            own = (halted.batch, halted.tapped) if halted and halted.tapped is not None else None
            self.proposer.follow(rows, prepared.shape, tokens, kept, own)
        self.storage.pool.copy(step.snapshots)
        if tokens is None:
            launched = self._without_tokens(len(step.rows), scores)
        elif self.proposer or step.snapshots:
            # Pages are lent and freed once a step has ended, so it ends after all that writes them.
            launched = launched.extended()
        if prepared.faults or scores.faults:
            return launched.noting([*prepared.faults, *scores.faults.values()])
        return launched

    def _sample(
        self, prepared: _Prepared, logits: Tensor, scores: PendingLogprobs
    ) -> tuple[SamplerOutput, Tensor, Tensor | None]:
        """Also returns each row's token, and after guesses, whether the row counts. Both are on the device."""
        rows, draws, on_device = prepared.rows, prepared.draws, prepared.draws_on_device
        guided = self.logits_pipeline.rows_of(rows.sampling_slots())
        fed = self.inputs.batch(prepared.shape).tokens[: len(logits)] if prepared.step.guesses else None
        in_turn = fed is not None and bool(draws["penalised"].any() or reading_output(guided))
        if fed is not None and in_turn:
            tokens, faults = verify.sample_in_turn(
                self.sampler, self.logits_pipeline, rows, fed, logits, draws, on_device
            )
        else:
            steer = partial(self.logits_pipeline.apply, guided) if guided else None
            tokens, faults = self.sampler.sample(logits, draws, on_device, steer), faults_of(guided)
        if guided:  # an operator's processor need not give the same on every rank
            self.ranks.follow_first_column(tokens)
            self.ranks.follow_first_column(self.sampler.last_tokens)
        scores.add_sampled(logits, tokens)
        kept = None if fed is None else verify.kept_rows(rows, fed, tokens)
        launched = end_step(logits.device, verify.marked(tokens, kept), scores, faults)
        if not in_turn:
            self.logits_pipeline.note_output(guided, launched)
        return launched, tokens, kept

    def _without_tokens(self, rows: int, scores: PendingLogprobs) -> SamplerOutput:
        return end_step(self.inputs.device, torch.zeros(rows, dtype=torch.int32), scores, [])

    def _pad(self, shape: BatchShape) -> None:
        rows = Rows([])
        self.inputs.upload(rows, [], [], self.sampler.draws(rows), shape)
        if self.adapters:
            self.adapters.upload(rows, shape)
