"""Runs one of the batch scheduler's steps on this rank: prepare its inputs, run the forward pass, sample."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from kvbaton.errors import InvalidOption

from ..distributed.collectives import Ranks
from ..forward.cuda_graphs import CudaGraphs, padded_shape
from ..forward.input_batch import Inputs, Rows
from ..kernels.operands import Batch, BatchShape
from ..kvcache.layout import KVLayout
from ..lora.slots import LoraSlots
from ..models.decoder import Decoder, DeepStack, Model
from ..multimodal.embeddings import MultimodalEmbeddings, Placeholder
from ..protocol.failures import log_failure
from ..protocol.scheduler_output import PENDING, Fault, SchedulerOutput
from ..sampling.logprobs import PendingLogprobs
from ..sampling.output import SamplerOutput, end_step
from ..sampling.sampler import Sampled, Sampler, SamplingMetadata
from ..speculative.proposer import Proposer


@dataclass(slots=True)
class PreparedStep:
    """A step whose inputs are on the device."""

    step: SchedulerOutput
    rows: Rows
    shape: BatchShape
    metadata: SamplingMetadata
    uses_lora: bool
    placeholders: list[Placeholder]
    faults: list[Fault]
    loading: bool  # its layers wait for their KV one by one, which a CUDA graph cannot
    deepstack: list[DeepStack] = field(default_factory=list)  # known once the step is embedded

    @property
    def all_positions(self) -> bool:
        """Whether it needs the hidden states of all tokens. CUDA graphs keep only each row's last."""
        return any(each.known for each in self.step.logprobs)


@dataclass
class ModelRunner:
    """Queues steps on the device, and returns without waiting for them."""

    decoder: Model
    kv_layout: KVLayout
    ranks: Ranks
    inputs: Inputs
    sampler: Sampler
    mm_inputs: MultimodalEmbeddings
    adapters: LoraSlots | None
    proposer: Proposer
    graphs: CudaGraphs
    stage_input: Tensor | None  # [tokens, hidden]: receives the hidden states of the pipeline stage before
    generates: bool
    chunk_tokens: int

    def launch(self, step: SchedulerOutput, beside: Sequence[list[int]]) -> SamplerOutput:
        """`beside` has the sizes of the rows in the other DP ranks' steps."""
        masks = self.sampler.processors.grammar_masks
        if (step.mask_requests or masks.requested) and self.ranks.last_stage:
            masks.request(step.mask_requests)
        output = self._execute(step, beside)
        if masks.requested:
            idle = not (step.rows or step.layers or step.finishes_aside or any(beside))
            return output.noting(masks.results(idle=idle))
        return output

    def logits(self, step: SchedulerOutput, beside: Sequence[list[int]]) -> Tensor | None:
        """Run a step without sampling. The last stage returns the logits after each row, [rows, vocabulary]."""
        states = self._hidden_states(self._prepare(step, beside))
        self.kv_layout.pool.copy(step.snapshots)
        if states is None or not (step.rows and self.ranks.last_stage):
            return None
        return self.decoder.logits(states[: len(step.rows)])

    def rehearse(self, step: SchedulerOutput) -> None:
        """Ask for the step's kernels, but use none of their results as an index. See compile_ahead.py."""
        prepared = self._prepare(step, ())
        if (states := self._hidden_states(prepared)) is not None and self.ranks.last_stage and self.generates:
            self.sampler.sample_locally(self.decoder.logits(states[: len(step.rows)]), prepared.metadata)

    def capture(self, shapes: list[BatchShape], uses_lora: bool) -> None:
        if isinstance(self.decoder, Decoder):
            tokens = max(shape.tokens for shape in shapes)
            self.mm_inputs.prepare_graphs(
                tokens, self.decoder.hidden, self.kv_layout.dtype, self.inputs.device
            )
        self.graphs.capture(shapes, uses_lora, self._pad, self._forward)
        self.proposer.capture(shapes, self._pad)

    def drop_graphs(self) -> None:
        self.graphs.drop()
        self.proposer.drop_graphs()
        self.mm_inputs.drop_features()

    def _execute(self, step: SchedulerOutput, beside: Sequence[list[int]]) -> SamplerOutput:
        prepared = self._prepare(step, beside)
        return self._finish(prepared, self._hidden_states(prepared))

    def _prepare(self, step: SchedulerOutput, beside: Sequence[list[int]]) -> PreparedStep:
        loading = self._swap(step)
        self.kv_layout.pool.copy(step.restores)
        faults = self._add_requests(step) if step.new_requests else []
        if step.tower:
            self.mm_inputs.run_tower(step.tower)
        rows, uses_lora = Rows(step.rows), False
        shape = BatchShape(*map(max, rows.shape, *map(BatchShape.of, beside))) if beside else rows.shape
        shape = padded_shape(shape, self._shapes_for(step)) if shape.tokens else shape
        on_host = self.sampler.metadata_of(rows)
        metadata = SamplingMetadata(
            on_host, self.inputs.upload(rows, step.tokens, step.page_writes, on_host, shape)
        )
        if self.adapters and (uses_lora := self.adapters.used_by(rows)):
            self.adapters.upload(rows, shape)
        placeholders = self.mm_inputs.take(step.rows)
        self.proposer.before_forward(step, rows, shape, metadata)
        own = placeholders if self.ranks.first_stage else []
        return PreparedStep(step, rows, shape, metadata, uses_lora, own, faults, loading)

    def _swap(self, step: SchedulerOutput) -> bool:
        if not ((host := self.kv_layout.host) and (step.swap_out or step.swap_in)):
            return False
        host.swap(step.swap_out, save=True)
        return host.swap_in(
            step.swap_in, self.kv_layout.stack if step.rows and not step.num_draft_tokens else None
        )

    def _add_requests(self, step: SchedulerOutput) -> list[Fault]:
        """Tell each part that keeps state by slot. An error fails only the request that caused it."""
        faults = []
        parts = self.sampler, self.mm_inputs, self.inputs.rope_offsets, self.adapters, self.proposer
        for request in step.new_requests:
            for part in parts:
                try:
                    if part:
                        part.add_request(request)
                except Exception as error:
                    if isinstance(error, InvalidOption):
                        option, problem = error.option, error.problem
                    else:
                        option, problem = "", log_failure("adding a request", error)
                    rows = (index for index, row in enumerate(step.rows) if row.slot == request.slot)
                    faults += [Fault(row, option, problem) for row in rows]
        return faults

    def _hidden_states(self, prepared: PreparedStep) -> Tensor | None:
        """Run this pipeline stage, from a CUDA graph if there is one for the step."""
        shape, ranks = prepared.shape, self.ranks
        if not shape.tokens:
            return None
        aux = self.proposer.aux_hidden_states(shape.tokens) if ranks.sizes.pp > 1 else None
        if self.stage_input is not None:
            ranks.receive_from_previous_stage(self.stage_input[: shape.tokens])
            if aux is not None:
                ranks.receive_from_previous_stage(aux)
        eager = prepared.all_positions or prepared.loading or not self._fill_graph_inputs(prepared)
        states = None if eager else self._replay(shape, prepared.uses_lora)
        if states is None:
            states = self._forward(shape, prepared.uses_lora, prepared)
        if prepared.loading and self.kv_layout.host:
            self.kv_layout.host.await_layer()
        if not ranks.last_stage:
            ranks.send_to_next_stage(states)
            if aux is not None:
                ranks.send_to_next_stage(aux)
        return states

    def _shapes_for(self, step: SchedulerOutput) -> list[BatchShape]:
        return self.graphs.shapes

    def _replay(self, shape: BatchShape, uses_lora: bool) -> Tensor | None:
        return self.graphs.replay(shape, uses_lora)

    def _fill_graph_inputs(self, prepared: PreparedStep) -> bool:
        """Returns False if no graph can take the step's multimodal inputs."""
        buffers, placeholders = self.mm_inputs.graph_inputs, prepared.placeholders
        if buffers:
            buffers.clear()
        if not placeholders:
            return True
        if not (buffers and prepared.shape.prefills and prepared.shape in self.graphs.shapes):
            return False
        buffers.fill([each.target for each in placeholders], self._merge(prepared, buffers.embeddings))
        return True

    def _forward(self, shape: BatchShape, uses_lora: bool, prepared: PreparedStep | None = None) -> Tensor:
        """`prepared` is None while a graph is captured."""
        batch, every = self._batch(shape, uses_lora), bool(prepared and prepared.all_positions)
        x = self._embed(batch, prepared) if self.stage_input is None else self.stage_input[: shape.tokens]
        if not isinstance(self.decoder, Decoder):
            return self.decoder.forward(x, batch, every=every)
        aux = self.proposer.aux_hidden_states(shape.tokens)
        deepstack = prepared.deepstack if prepared else []
        if not prepared and shape.prefills and self.mm_inputs.graph_inputs:
            deepstack = self.mm_inputs.graph_inputs.apply(x)
        return self.decoder.forward(x, batch, every=every, aux_states=aux, deepstack=deepstack)

    def _embed(self, batch: Batch, prepared: PreparedStep | None) -> Tensor:
        sampled = self.sampler.last_tokens.index_select(0, batch.slots)
        x = self.decoder.embed(torch.where(batch.tokens == PENDING, sampled, batch.tokens, out=batch.tokens))
        if prepared and prepared.placeholders:
            prepared.deepstack = self._merge(prepared, x)
        return x

    def _merge(self, prepared: PreparedStep, x: Tensor) -> list[DeepStack]:
        if self.ranks.sizes.shards == 1:
            return self.mm_inputs.merge_or_fail(prepared.placeholders, x, prepared.faults)
        # Only one rank reports faults, so an error on another must end the worker to be noticed.
        return self.mm_inputs.merge(prepared.placeholders, x)

    def _batch(self, shape: BatchShape, uses_lora: bool, words: Tensor | None = None) -> Batch:
        """With a copy of the inputs' `words`, it outlasts later steps."""
        lora = self.adapters.batch(shape, copy=words is not None) if uses_lora and self.adapters else None
        return self.inputs.batch(shape, lora, words)

    def _finish(
        self, prepared: PreparedStep, states: Tensor | None, own: tuple[Batch, Tensor | None] | None = None
    ) -> SamplerOutput:
        """All that follows the last layer. `own` has the batch and aux hidden states, if not in the shared buffers."""
        step, rows = prepared.step, prepared.rows
        if states is None or not (step.rows and self.ranks.last_stage):
            self.kv_layout.pool.copy(step.snapshots)
            return self._without_tokens(0, PendingLogprobs([]))
        logprobs = PendingLogprobs(step.logprobs)
        if prepared.all_positions:
            starts = (rows.ends - rows.sizes).tolist()
            logprobs.add_prompts(states, starts, self.decoder.logits)
            logprobs.add_hidden_states(states, starts, self.decoder.normed)
            batch = own[0] if own else self.inputs.batch(prepared.shape)
            states = states.index_select(0, batch.last[: len(step.rows)])
        else:
            states = states[: len(step.rows)]
            logprobs.add_hidden_states(states, None, self.decoder.normed)
        sampled = output = None
        if self.generates and rows.samples.any():
            sampled, output = self._sample(prepared, self.decoder.logits(states), logprobs)
        self.proposer.after_sampling(rows, prepared.shape, sampled, own)
        self.kv_layout.pool.copy(step.snapshots)
        if output is None:
            output = self._without_tokens(len(step.rows), logprobs)
        elif self.proposer.writes_pages or step.snapshots:
            # Pages are sent and freed once a step has ended, so it must end after all that writes them.
            output = output.extended()
        if prepared.faults or logprobs.faults:
            return output.noting([*prepared.faults, *logprobs.faults.values()])
        return output

    def _sample(
        self, prepared: PreparedStep, logits: Tensor, logprobs: PendingLogprobs
    ) -> tuple[Sampled, SamplerOutput]:
        if prepared.step.num_draft_tokens:
            sampled = self.proposer.verify(prepared.rows, prepared.shape, logits, prepared.metadata)
        else:
            sampled = self.sampler.sample(logits, prepared.metadata)
        logprobs.add_sampled(logits, sampled.tokens)
        output = end_step(logits.device, sampled.result(), logprobs, sampled.faults)
        self.sampler.processors.note_output(sampled.processed, output)
        return sampled, output

    def _without_tokens(self, rows: int, logprobs: PendingLogprobs) -> SamplerOutput:
        return end_step(self.inputs.device, torch.zeros(rows, dtype=torch.int32), logprobs, [])

    def _pad(self, shape: BatchShape) -> None:
        """Upload a batch of this shape that is all padding."""
        rows = Rows([])
        self.inputs.upload(rows, [], [], self.sampler.metadata_of(rows), shape)
        if self.adapters:
            self.adapters.upload(rows, shape)
