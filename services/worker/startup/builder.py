"""Loads a rank's part of a decoder, gives it a pool, and gets it ready for the planner's steps."""

import logging
import time
from collections.abc import Sequence

import torch
from torch import Tensor

from kvbaton.checkpoint.checkpoint import Checkpoint
from kvbaton.config.settings import WorkerSettings
from kvbaton.errors import StartupError

from ..batching.batch_builder import CPU_CHUNK
from ..distributed.collectives import Ranks
from ..forward.cuda_graphs import MOST_PADDED_TOKENS, CudaGraphs, graph_shapes
from ..forward.input_batch import BatchShape, Inputs
from ..kernels.device import choose_dtype, open_device, use_threads
from ..kvcache.allocator import SPARE_PAGE, pages_for
from ..kvcache.pool import PagePool
from ..kvcache.sizing import GIB, free_bytes, must_fit, pool_pages
from ..lora.slots import LoraSlots
from ..model_loader.config import Adaptable, read_config
from ..model_loader.parameters import Parameters
from ..model_loader.safetensors_reader import open_weights
from ..model_loader.sharded_loader import Loader, QuantConfig
from ..models.build import load_decoder, survey
from ..models.decoder import Decoder
from ..multimodal.embeddings import MultimodalEmbeddings
from ..multimodal.idefics3 import VisionTower
from ..protocol.scheduler_output import SchedulerOutput
from ..runner.controls import ModelControls
from ..runner.layerwise import LayerwiseModelRunner
from ..runner.model_runner import ModelRunner
from ..runner.pooling_runner import EncoderRunner
from ..sampling.output import SamplerOutput
from ..sampling.sampler import Sampler
from ..speculative.eagle_proposer import EagleProposer
from ..speculative.policy import MOST_ROWS
from ..speculative.proposer import Proposer
from ..structured_output.grammar import Grammars
from ..weights.sleep import SleepMode
from . import warmup

log = logging.getLogger(__name__)


class DecoderRunner:
    """Construct it and launch steps on one thread. Any thread may wait for them."""

    def __init__(
        self,
        settings: WorkerSettings,
        checkpoint: Checkpoint,
        only: list[BatchShape] | None = None,
        ranks: Ranks | None = None,
    ) -> None:
        """With `only`, which needs --kv-tokens, a GPU captures these shapes and prepares for nothing else."""
        self._only, self._ranks = only, ranks or Ranks()
        self.config, self._sees = read_config(checkpoint), bool(checkpoint.vision)
        self.device, self._threads = open_device(settings), torch.get_num_threads()
        on_a_cpu = 128 if checkpoint.vision else CPU_CHUNK  # a tile takes as long as hundreds of tokens
        usual = 8192 if self.device.type == "cuda" else on_a_cpu
        # Smaller chunks let a prompt of the usual size keep all stages busy.
        self.chunk_tokens = settings.chunk_tokens or max(64, usual // self._ranks.sizes.pp)
        if settings.layerwise_tokens >= self.chunk_tokens:
            raise StartupError(
                f"--layerwise-tokens {settings.layerwise_tokens} would never halt a step of at most "
                f"{self.chunk_tokens} tokens; lower it, or raise --chunk-tokens"
            )
        self._settings = settings
        self._most_rows = max(settings.max_running, MOST_ROWS if settings.speculate else 0)
        self._dtype = choose_dtype(settings, self.config.stored_dtype, self.device)
        self._quant_config = QuantConfig(
            checkpoint.fp8, settings.weight_dtype == "fp8", settings.kv_dtype == "fp8"
        )
        self._store = Parameters(self.device, self._dtype)
        self._grammars = Grammars(checkpoint, self.config.vocabulary, settings.trust_remote_code)
        free = free_bytes(self.device)
        with must_fit(self.device, self.chunk_tokens, free):
            whole, adaptable = self._survey(checkpoint, free)
            self.steps = self._make_steps(self._load(checkpoint, whole), adaptable)
            self._allocate(free)
            if self.device.type == "cuda" and only:
                self.steps.capture(only, False)
            elif self.device.type == "cuda":
                self._warm_up()
        self.fingerprint |= self.pool.layout() | (
            {"kv_shape": whole.storage.format.contents} if whole else {}
        )
        self.slices = self.storage.slices()
        self.depth = self.decoder.depth if isinstance(self.decoder, Decoder) else 1
        sleep_mode = SleepMode(self._store, self.pool, self.steps.drop_graphs, self._get_ready, self._ranks)
        self.controls = ModelControls(
            settings, checkpoint, self._store, sleep_mode, self._grammars, self.steps.adapters
        )

    @torch.inference_mode()  # which takes a fifth off the cost of each small operation
    def launch(self, step: SchedulerOutput, beside: Sequence[list[int]] = ()) -> SamplerOutput:
        """Queue a step. On a GPU this does not wait for it, and only a grammar or processor waits for the last."""
        self._check_memory()
        if spare := self._settings.spare_threads:
            use_threads(self._threads - spare * step.spares_threads)
        return self.steps.launch(step, beside)

    def logits(self, step: SchedulerOutput, beside: Sequence[list[int]] = ()) -> Tensor | None:
        self._check_memory()
        return self.steps.logits(step, beside)

    def _check_memory(self) -> None:
        if not (self._store.on_device and self.pool.tensor.numel()):
            raise RuntimeError("a step cannot run while memory is released")

    def _held_as(self) -> object:
        return "FP8" if self._quant_config.stored or self._quant_config.others else self._dtype

    def _survey(self, checkpoint: Checkpoint, free: int) -> tuple[Loader | None, Adaptable | None]:
        """Refuse what cannot work, before any weight is read. Returns the loader of the whole model."""
        settings, ranks, whole, adaptable = self._settings, self._ranks, None, None
        if checkpoint.native:
            decoder, whole = survey(
                checkpoint, settings.page_size, self._dtype, quant_config=self._quant_config
            )
            whole.ranks.check(ranks.sizes)
            adaptable, own = decoder.adaptable(), whole
            if ranks.sizes.ranks > 1:
                decoder, own = survey(
                    checkpoint,
                    settings.page_size,
                    self._dtype,
                    ranks,
                    whole.storage.kv_spec,
                    self._quant_config,
                )
                adaptable = adaptable and decoder.adaptable()
            if (needed := own.store.nbytes) > free:
                raise StartupError(
                    f"the weights need {needed / GIB:.1f} GiB as {self._held_as()}, "
                    f"and {self.device} has {free / GIB:.1f} GiB free"
                )
        if settings.max_adapters and not adaptable:
            raise StartupError(
                f"--max-adapters is not supported for a model of type {checkpoint.config['model_type']}"
            )
        return whole, adaptable if settings.max_adapters else None

    def _load(self, checkpoint: Checkpoint, whole: Loader | None) -> VisionTower | None:
        began, random = time.monotonic(), self._settings.random_weights
        log.info("loading the weights to %s as %s", self.device, self._held_as())
        weights = open_weights(checkpoint, self.device, random=random)
        draft = open_weights(checkpoint.draft, self.device, random=random) if checkpoint.draft else None
        loader = Loader(weights, self._store, self._settings.page_size, self._ranks, self._quant_config)
        kv_spec = None
        if whole and self._ranks.sizes.ranks > 1:
            kv_spec = whole.storage.kv_spec
            if random:
                self._store.unused = {name: tuple(each.shape) for name, each in whole.store.named.items()}
        self.decoder, self.storage = load_decoder(checkpoint, loader, draft, kv_spec), loader.storage
        self.kv_spec = self.storage.kv_spec
        self._store.start_packing(free_bytes(torch.device("cpu")))
        tower = (
            VisionTower(checkpoint, loader.wide()) if checkpoint.vision and self._ranks.first_stage else None
        )
        self.fingerprint = {"weights": weights.identity()}
        if self._quant_config.others:
            self.fingerprint["weight_dtype"] = "fp8"
        if checkpoint.draft and draft:
            self.fingerprint["draft"] = f"{checkpoint.draft.identity()['config']}-{draft.identity()}"
        torch.cuda.empty_cache()  # or a small tensor could pin a large block when the weights are released
        log.info("loaded %.1f GiB of weights in %.1f s", self._store.nbytes / GIB, time.monotonic() - began)
        if self._store.group is not None:
            log.info("%.1f GiB of them are FP8", self._store.fp8_bytes / GIB)
        return tower

    def _make_steps(self, tower: VisionTower | None, adaptable: Adaptable | None) -> ModelRunner:
        settings, config, device, kv_spec = self._settings, self.config, self.device, self.kv_spec
        slots, pages_per_slot = settings.max_running, pages_for(config.context_length, settings.page_size)
        # Padding to a graph's shape less than doubles a step, above the smallest shape.
        most_tokens = 2 * self.chunk_tokens + 16
        groups = kv_spec.state_group + bool(kv_spec.state_pages)
        inputs = Inputs(slots, max(pages_per_slot, kv_spec.state_pages), most_tokens, device, groups)
        sampler = Sampler(slots + 1, config.vocabulary, device, self._ranks)
        proposer, adapters, stage_input = Proposer(inputs, sampler), None, None
        if adaptable:
            adapters = LoraSlots(
                settings.max_adapters,
                settings.max_adapter_rank,
                adaptable,
                self._store,
                slots + 1,
                most_tokens,
            )
        if isinstance(decoder := self.decoder, Decoder):
            most_tokens = min(most_tokens, max(self.chunk_tokens, MOST_PADDED_TOKENS))
            if decoder.draft:
                proposer = EagleProposer(
                    inputs, sampler, decoder, decoder.draft, settings.speculate_tokens, most_tokens
                )
            if not self._ranks.first_stage:
                stage_input = torch.zeros(most_tokens, decoder.hidden, dtype=self._dtype, device=device)
        return (LayerwiseModelRunner if settings.layerwise_tokens else ModelRunner)(
            self.decoder,
            self.storage,
            self._ranks,
            inputs,
            sampler,
            MultimodalEmbeddings(tower),
            adapters,
            proposer,
            CudaGraphs(),
            stage_input,
            config.generates,
        )

    def _allocate(self, free: int) -> None:
        settings, device, page = self._settings, self.device, self.storage.format
        if device.type == "cuda" and not self._only:
            log.info("compiling kernels and measuring the largest step")
            self.pool = self.storage.pool = PagePool(0, page, device)
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            for step in warmup.largest_steps(self._bounds()):
                self.launch(step).wait()
            torch.cuda.empty_cache()
        pages = pool_pages(settings, self.kv_spec, self.config.context_length, page.nbytes, device, free)
        pages = self._ranks.least(pages)  # a page has the same number on every rank
        swap_bytes = int(settings.swap_gib * GIB) // self._ranks.sizes.ranks
        self.pool = self.storage.pool = PagePool(pages, page, device, swap_bytes)
        log.info(
            "the pool holds %d pages of %d tokens in %.1f GiB", pages, page.tokens, pages * page.nbytes / GIB
        )

    def _warm_up(self) -> None:
        began = time.monotonic()
        self._get_ready()
        for step in warmup.varied_steps(self._bounds()):
            self.launch(step).wait()
        self.steps.sampler.processors.warm_up(self._dtype)
        for spans in (None, [(0, 8)]):
            self.pool.checksums([SPARE_PAGE], spans)
        if self.kv_spec.has_tail:
            self.pool.copy([(SPARE_PAGE, SPARE_PAGE)])
        self.pool.write([SPARE_PAGE], self.pool.read([SPARE_PAGE]))
        log.info("warmed up in %.1f s", time.monotonic() - began)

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
        return warmup.Bounds(
            slot=self.steps.inputs.spare_slot,
            rows=self._most_rows,
            tokens=tokens,
            context_length=config.context_length,
            generates=config.generates,
            adapters=bool(self.steps.adapters),
            mm_inputs=self.steps.mm_inputs.sample_tiles(min(tokens, config.context_length)),
            sees=self._sees,
        )


def open_runner(
    settings: WorkerSettings, checkpoint: Checkpoint, ranks: Ranks | None = None
) -> DecoderRunner | EncoderRunner:
    if settings.page_size.bit_count() != 1:
        raise StartupError(f"--page-size must be a power of two, not {settings.page_size}")
    return (
        EncoderRunner(settings, checkpoint)
        if checkpoint.encoder
        else DecoderRunner(settings, checkpoint, ranks=ranks)
    )
