"""Loads a rank's part of a decoder, allocates its KV pool, and warms it up."""

import logging
import time
from collections.abc import Sequence

import torch
from torch import Tensor

from kvbaton.checkpoint.checkpoint import Checkpoint, digest
from kvbaton.cluster.step_costs import StepCosts
from kvbaton.config.settings import WorkerSettings

from ..distributed.collectives import Ranks
from ..forward.cuda_graphs import MOST_PADDED_TOKENS, CudaGraphs, graph_shapes
from ..forward.input_batch import Inputs
from ..forward.mrope import rope_offsets_for
from ..kernels import invariance
from ..kernels.device import choose_dtype, open_device, use_threads
from ..kernels.operands import BatchShape
from ..kernels.partition import check_divisible
from ..kvcache.allocator import FIRST_PAGE, SPARE_PAGE, pages_for
from ..kvcache.host_pool import HostPool
from ..kvcache.pool import PagePool
from ..kvcache.reshard import PageLayout
from ..kvcache.sizing import GIB, check_room, free_bytes, host_budget, host_memory, must_fit, pool_pages
from ..lora.slots import LoraSlots
from ..lora.targets import find_targets
from ..model_loader.config import read_config
from ..model_loader.parameters import Parameters
from ..model_loader.safetensors_reader import open_weights
from ..model_loader.sharded_loader import Loader
from ..models.build import load_decoder
from ..models.decoder import Decoder
from ..models.mtp import Mtp
from ..multimodal.embeddings import MultimodalEmbeddings
from ..multimodal.encoder_cache import EncoderCache
from ..multimodal.registry import load_tower, served_part
from ..protocol.scheduler_output import SchedulerOutput
from ..runner.controls import ModelControls
from ..runner.layerwise import LayerwiseModelRunner
from ..runner.model_runner import ModelRunner
from ..runner.side_by_side import SideBySideRunner
from ..sampling.output import SamplerOutput
from ..sampling.sampler import Sampler
from ..speculative.draft_proposer import DraftProposer
from ..speculative.policy import MOST_ROWS
from ..speculative.proposer import Proposer
from ..speculative.recurrent_state import StateReplay
from ..structured_output.grammar import Grammars
from ..weights.sleep import SleepMode
from . import warmup
from .determinism import fingerprint_of
from .plan import LoadPlan
from .step_timer import StepTimer

log = logging.getLogger(__name__)


class DecoderRunner:
    """One rank of a decoder, ready for steps. Construct it and launch steps on one thread; any thread may wait."""

    def __init__(
        self,
        settings: WorkerSettings,
        checkpoint: Checkpoint,
        only: list[BatchShape] | None = None,
        ranks: Ranks | None = None,
    ) -> None:
        """With `only`, which needs --kv-tokens, a GPU captures these shapes and prepares for nothing else."""
        self._only, self._ranks = only, ranks or Ranks()
        checkpoint = served_part(checkpoint, random_weights=settings.random_weights)
        self.config, self._media = read_config(checkpoint), checkpoint.media
        self.device, self._threads = open_device(settings), torch.get_num_threads()
        self._settings = settings
        self.step_costs: StepCosts | None = None
        self._most_rows = max(settings.max_running, MOST_ROWS if settings.speculate else 0)
        self._dtype = choose_dtype(settings, self.config.stored_dtype, self.device)
        self._plan = plan = LoadPlan(settings, checkpoint, self.device.type, self._dtype, self._ranks)
        invariance.set_enabled(plan.deterministic)
        self._ranks.in_order = plan.deterministic
        if settings.side_by_side:
            check_divisible(self.device)
        self.chunk_tokens, self.tower, whole = plan.chunk_tokens, plan.tower, plan.whole
        self._params = Parameters(self.device, self._dtype, plan.quant_configs)
        self._grammars = Grammars(checkpoint, self.config.vocabulary, settings.trust_remote_code)
        free = free_bytes(self.device)
        if plan.own:
            check_room(plan.own.ctx.loader.params.nbytes, plan.held_as, self.device, free)
        with must_fit(self.device, self.chunk_tokens, free):
            self.steps = self._make_steps(self._load(checkpoint, whole), whole)
            self._allocate(free)
            if self.device.type == "cuda" and only:
                self.steps.capture(only, bool(self.steps.adapters))
            elif self.device.type == "cuda":
                self._warm_up()
            if self.decoder.capturable and not only:
                self.step_costs = self._time_steps()
        self.fingerprint |= self.pool.layout() | (
            {"kv_shape": whole.ctx.kv_layout.format.contents} if whole else {}
        )
        self.fingerprint["dtype"] = str(self._dtype).removeprefix("torch.")
        self.slices = self.kv_layout.slices()
        self.unsharded = self._unsharded(whole)
        self.depth = self.decoder.depth if isinstance(self.decoder, Decoder) else 1
        sleep_mode = SleepMode(self._params, self.pool, self.steps.drop_graphs, self._get_ready, self._ranks)
        adapters, on_update = self.steps.adapters, self.steps.mm_inputs.drop_features
        self.controls = ModelControls(
            settings, checkpoint, self._params, sleep_mode, self._grammars, adapters, on_update
        )

    @torch.inference_mode()  # which takes a fifth off the cost of each small operation
    def launch(self, step: SchedulerOutput, beside: Sequence[list[int]] = ()) -> SamplerOutput:
        """Queue a step. On a GPU this waits for the previous step only if a grammar or plug-in needs its tokens."""
        self._check_memory()
        if spare := self._settings.spare_threads:
            use_threads(self._threads - spare * step.spares_threads)
        return self.steps.launch(step, beside)

    def logits(self, step: SchedulerOutput, beside: Sequence[list[int]] = ()) -> Tensor | None:
        self._check_memory()
        return self.steps.logits(step, beside)

    def _unsharded(self, whole: Decoder | None) -> PageLayout:
        if not (whole and isinstance(self.decoder, Decoder)):
            return PageLayout(self.pool.page_bytes, self.slices)
        # A dry run cannot know under which root the checkpoint stores its layers.
        guessed, stored = f"{whole.ctx.root}layers.", f"{self.decoder.ctx.root}layers."
        slices = [
            each._replace(name=stored + each.name.removeprefix(guessed))
            if each.name.startswith(guessed)
            else each
            for each in whole.ctx.kv_layout.slices()
        ]
        return PageLayout(whole.ctx.kv_layout.format.nbytes, slices)

    def _check_memory(self) -> None:
        if not (self._params.on_device and self.pool.tensor.numel()):
            raise RuntimeError("a step cannot run while memory is released")

    def _load(self, checkpoint: Checkpoint, whole: Decoder | None) -> EncoderCache | None:
        began, random = time.monotonic(), self._settings.random_weights
        log.info("loading the weights to %s as %s", self.device, self._plan.held_as)
        weights = open_weights(checkpoint, self.device, random=random)
        draft = None
        if whole and isinstance(whole.draft, Mtp):
            whole.draft.check_stored(weights.tensors)
        elif checkpoint.draft:
            draft = open_weights(checkpoint.draft, self.device, random=random)
        loader, kv_spec = Loader(weights, self._params, self._plan.options, self._ranks), None
        if whole and self._ranks.sizes.ranks > 1:
            kv_spec = whole.ctx.kv_layout.kv_spec
            if random:
                named = whole.ctx.loader.params.named
                self._params.unused = {name: tuple(each.shape) for name, each in named.items()}
        self.decoder = load_decoder(checkpoint, loader, draft, kv_spec)
        self.kv_layout, self._attention = loader.kv_layout, loader.attention
        self.kv_spec = self.kv_layout.kv_spec
        self._params.start_packing(free_bytes(torch.device("cpu")))
        tower = load_tower(checkpoint, loader)
        self.fingerprint = {"weights": weights.identity()} | fingerprint_of(self._settings)
        if checkpoint.media:
            self.fingerprint["media"] = digest(repr(checkpoint.media).encode())
        if self._plan.options.quantize_all:
            self.fingerprint["weight_dtype"] = self._settings.weight_dtype
        if checkpoint.draft:
            config = checkpoint.draft.identity()["config"]
            self.fingerprint["draft"] = f"{config}-{draft.identity()}" if draft else "mtp"
        torch.cuda.empty_cache()  # or a small tensor could pin a large block when the weights are released
        log.info("loaded %.1f GiB of weights in %.1f s", self._params.nbytes / GIB, time.monotonic() - began)
        if self._params.quantized:
            log.info("%.1f GiB of them are %s", self._params.quantized_bytes / GIB, self._plan.held_as)
        return EncoderCache(tower, self.tower.batch_tokens, self.device) if tower and self.tower else None

    def _make_steps(self, encoder_cache: EncoderCache | None, whole: Decoder | None) -> ModelRunner:
        settings, config, device, kv_spec = self._settings, self.config, self.device, self.kv_spec
        slots, pages_per_slot = settings.max_running, pages_for(config.context_length, settings.page_size)
        # Padding to a graph's shape less than doubles a step, above the smallest shape.
        most_tokens = 2 * self.chunk_tokens + 16
        groups = kv_spec.state_group + bool(kv_spec.state_pages)
        width, offsets = max(pages_per_slot, kv_spec.state_pages), rope_offsets_for(self._media, slots + 1)
        inputs = Inputs(slots, width, most_tokens, device, groups, self._attention, offsets)
        sampler = Sampler(slots + 1, config.vocabulary, device, self._ranks, self._grammars.decode)
        decoder, replay = self.decoder, None
        # Pipeline stages only prefill, so they verify nothing.
        if settings.speculate and kv_spec.state_pages and self._ranks.sizes.pp == 1:
            assert isinstance(decoder, Decoder)
            replay = StateReplay(decoder)
        proposer, adapters, stage_input = Proposer(inputs, sampler, replay), None, None
        if settings.max_adapters:
            adapters = self._make_lora_slots(whole, slots + 1, most_tokens)
        if isinstance(decoder, Decoder):
            most_tokens = min(most_tokens, max(self.chunk_tokens, MOST_PADDED_TOKENS))
            if decoder.draft:
                proposer = DraftProposer(
                    inputs, sampler, replay, decoder, decoder.draft, settings.speculate_tokens, most_tokens
                )
            if not self._ranks.first_stage:
                stage_input = torch.zeros(most_tokens, decoder.hidden, dtype=self._dtype, device=device)
        kind = LayerwiseModelRunner if settings.layerwise_tokens else ModelRunner
        return (SideBySideRunner if settings.side_by_side else kind)(
            self.decoder,
            self.kv_layout,
            self._ranks,
            inputs,
            sampler,
            MultimodalEmbeddings(encoder_cache),
            adapters,
            proposer,
            CudaGraphs(),
            stage_input,
            config.generates,
            self.chunk_tokens,
        )

    def _make_lora_slots(self, whole: Decoder | None, sequences: int, most_tokens: int) -> LoraSlots:
        assert whole and isinstance(self.decoder, Decoder)
        count = self._settings.max_adapters
        targets = find_targets(whole, self._settings, self._ranks.sizes.dp)
        slots = LoraSlots(count, targets, self.decoder.ctx.linears, self._params, sequences, most_tokens)
        experts = f", and {targets.max_expert_rank} on routed experts," if targets.experts else ""
        log.info(
            "%d LoRA slots of rank %d%s take %.2f GiB", count, targets.max_rank, experts, slots.nbytes / GIB
        )
        return slots

    def _allocate(self, free: int) -> None:
        settings, device, page = self._settings, self.device, self.kv_layout.format
        graph_bytes = 0
        if device.type == "cuda" and not self._only:
            log.info("compiling kernels and measuring the largest step")
            self.pool = self.kv_layout.pool = PagePool(0, page, device)
            self._compile()
            graph_bytes = self._graph_bytes() + (self.tower.spare_bytes if self.tower else 0)
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            for step in warmup.largest_steps(self._bounds()):
                self.launch(step).wait()
            torch.cuda.empty_cache()
        pages = pool_pages(
            settings, self.kv_spec, self.config.context_length, page.nbytes, device, free, graph_bytes
        )
        pages = self._ranks.all_reduce_min(pages)  # a page has the same number on every rank
        self.pool = self.kv_layout.pool = PagePool(pages, page, device)
        gpus = torch.cuda.device_count() if device.type == "cuda" else 0
        budget = host_budget(settings, gpus, pages * page.nbytes, self._params.nbytes, host_memory())
        # The leader of several ranks moves their host pages to and from a storage.
        shared = self._ranks.sizes.ranks > 1 and bool(settings.disk_cache or settings.shared_cache)
        self.host = self.kv_layout.host = HostPool(self.pool, budget, shared=shared)
        log.info(
            "the pool holds %d pages of %d tokens in %.1f GiB", pages, page.tokens, pages * page.nbytes / GIB
        )

    @torch.inference_mode()
    def _compile(self) -> None:
        from ..kernels.compile_ahead import compile_only  # a CPU build of torch comes without Triton

        with compile_only(self.device):
            for step in warmup.rehearsal_steps(self._bounds()):
                self.steps.rehearse(step)
            self.steps.sampler.processors.warm_up(self._dtype)
            self._warm_checksums()

    def _warm_checksums(self) -> None:
        for spans in (None, [(0, 8)]):
            self.pool.checksums([SPARE_PAGE], spans)

    def _graph_bytes(self) -> int:
        """Graphs have memory of their own. It peaks at the most decode rows, or at the largest mixed batch.

        The graphs of each division of the GPU take about as much again.
        """
        if not (self._settings.cuda_graphs and self.decoder.capturable):
            return 0
        shapes = graph_shapes(self._most_rows, self.chunk_tokens)
        torch.cuda.reset_peak_memory_stats()
        for shape in (max(shapes, key=lambda shape: shape.decodes), shapes[-1]):
            self.launch(warmup.fullest_step(self._bounds(), shape)).wait()
        peak = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        return peak * (1 + len(self._bounds().divisions))

    def _warm_up(self) -> None:
        began = time.monotonic()
        self._get_ready()
        for step in warmup.varied_steps(self._bounds()):
            self.launch(step).wait()
        self.launch(warmup.fullest_step(self._bounds(), BatchShape(1, 1, 1, 0))).wait()
        self.steps.proposer.warm_up()
        self.steps.sampler.processors.warm_up(self._dtype)
        self._warm_checksums()
        if self.kv_spec.is_hybrid:
            self.pool.copy([(SPARE_PAGE, SPARE_PAGE)])
        self.pool.write([SPARE_PAGE], self.pool.read([SPARE_PAGE]))
        log.info("warmed up in %.1f s", time.monotonic() - began)

    def _time_steps(self) -> StepCosts | None:
        timer = StepTimer(self.launch, self._bounds(), self.config.vocabulary, gpu=self.device.type == "cuda")
        pages = timer.read_from(range(FIRST_PAGE, FIRST_PAGE + self.pool.pages), self._settings.page_size)
        self.pool.as_bytes[pages.start : pages.stop].zero_()  # stale bytes may be NaN
        return timer.costs()

    def _get_ready(self) -> None:
        """On a GPU: capture the graphs, and take the memory of the largest step."""
        if self._settings.cuda_graphs and self.decoder.capturable:
            shapes, adapters = graph_shapes(self._most_rows, self.chunk_tokens), bool(self.steps.adapters)
            log.info("capturing %d CUDA graphs", len(shapes) * (1 + adapters))
            self.steps.capture(shapes, adapters)
            torch.cuda.empty_cache()  # what the capture's stream has cached is of no use to steps
        for step in warmup.largest_steps(self._bounds()):
            self.launch(step).wait()

    def _bounds(self) -> warmup.Bounds:
        config, tokens = self.config, self.chunk_tokens
        divisions = self.steps.divisions if isinstance(self.steps, SideBySideRunner) else {}
        return warmup.Bounds(
            slot=self.steps.inputs.spare_slot,
            rows=self._most_rows,
            tokens=tokens,
            context_length=config.context_length,
            generates=config.generates,
            adapters=bool(self.steps.adapters),
            media=self._media,
            tower=self.tower,
            divisions=tuple((sms, each.tile) for sms, each in divisions.items()),
        )
