"""Puts the batch schedulers together from the settings. Batch builders are registered here."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from kvbaton.checkpoint.draft import speculation_method
from kvbaton.cluster.step_costs import StepCosts
from kvbaton.config.settings import WorkerSettings

from ..batching.batch_builder import CPU_CHUNK, BatchBuilder, Limits
from ..batching.drift import Drift
from ..batching.layerwise import LayerwiseBuilder
from ..batching.pacing import Pacing
from ..batching.scheduler import Scheduler
from ..batching.side_by_side import SideBySideBuilder
from ..batching.tower import TowerScheduler
from ..kv_tiers.host_connector import HostConnector
from ..kvcache.connector import KVConnector
from ..kvcache.manager import KVCacheManager
from ..kvcache.radix_cache import RadixCache
from ..protocol.scheduler_output import SchedulerOutput
from ..speculative.backoff import Backoff
from ..speculative.ngram_proposer import propose_ngram
from ..speculative.policy import SpeculativeBuilder, propose_on_device, schedule_in_lockstep
from .colocation import DecodeThrottle
from .engine import Engine, Schedule
from .loaded_model import ModelInfo


def make_scheduler(
    settings: WorkerSettings, model_info: ModelInfo, page_bytes: int, connectors: list[KVConnector]
) -> tuple[Scheduler, HostConnector]:
    """For one DP rank, whose pages have `page_bytes` over all its shards. Host memory is asked after `connectors`."""
    draft_model = speculation_method(settings) in ("eagle3", "mtp")
    caches = settings.prefix_cache and not model_info.encoder
    cache = RadixCache(model_info.pages, model_info.kv_spec, keep=caches, lookahead=int(draft_model))
    swap_gib, dp = settings.swap_gib, settings.dp
    swap_pages = None if swap_gib is None else int(swap_gib * (1 << 30)) // (dp * page_bytes)
    # DP ranks take each step together, so none is ever alone.
    host = HostConnector(cache, swap_pages=swap_pages, in_steps=dp == 1)
    kv = KVCacheManager(
        cache,
        [*connectors, host],
        num_slots=settings.max_running,
        reserve_tokens=settings.reserve_tokens,
        snapshot_spacing=model_info.chunk_tokens,
    )
    pipelined = settings.pp > 1  # the first stage does not have the token that the last has sampled
    limits = Limits(
        model_info.chunk_tokens,
        chunked_prefill=not model_info.encoder,
        overlaps=not pipelined,
        pacing=_pacing(settings, model_info),
    )
    builder = BatchBuilder(kv, limits)
    if model_info.step_costs and model_info.step_costs.divisions:
        builder = SideBySideBuilder(kv, limits)
    if settings.layerwise_tokens:
        builder = LayerwiseBuilder(kv, limits, model_info.layers, settings.layerwise_tokens)
    if settings.speculate and not pipelined:
        propose = propose_on_device if draft_model else propose_ngram
        backoff = Backoff() if settings.speculate_backoff else None
        builder = SpeculativeBuilder(builder, propose, settings.speculate_tokens, backoff, chains=draft_model)
    tower = None
    if model_info.tower:
        step_tokens = settings.layerwise_tokens or model_info.chunk_tokens
        tower = TowerScheduler(model_info.tower, kv.admitted, step_tokens, keep=caches)
    return Scheduler(kv, builder, tower), host


def _pacing(settings: WorkerSettings, model_info: ModelInfo) -> Pacing:
    # Layer-wise prefill has its own way to keep streams even.
    costs = model_info.step_costs if settings.pacing and not settings.layerwise_tokens else None
    tpot, ttft = (each and each / 1000 for each in (settings.tpot_ms, settings.ttft_ms))
    if costs and model_info.gpu:
        return Pacing.from_costs(costs, tpot, ttft)
    pacing = Pacing()
    if not settings.chunk_tokens and model_info.chunk_tokens <= CPU_CHUNK:
        pacing = Pacing(beside_decode=CPU_CHUNK // 4, crowded=CPU_CHUNK // 4)
    return replace(pacing, costs=costs, tpot=tpot)


def follow_drift(engine: Engine, costs: StepCosts, report: Callable[[StepCosts], object]) -> None:
    """Keep pacing's costs, and those that the worker reports, near the times of its steps."""
    drift = Drift(costs)

    def on_step(step: SchedulerOutput, seconds: float) -> None:
        if drift.observe(step, seconds):
            for limits in (each.builder.limits for each in engine.schedulers):
                limits.pacing = replace(limits.pacing, costs=limits.pacing.costs and drift.costs)
            report(drift.costs)

    engine.on_step = on_step


def make_schedule(settings: WorkerSettings, engine: Engine) -> Schedule:
    """The function that gives the engine its next step for every DP rank."""
    schedulers = engine.schedulers
    schedule: Schedule = lambda: [each.schedule() for each in schedulers]  # noqa: E731
    if len(schedulers) > 1 and isinstance(schedulers[0].builder, SpeculativeBuilder):
        schedule = partial(schedule_in_lockstep, schedulers)
    if len(schedulers) > 1:
        schedule = partial(_paced_together, schedulers, schedule)
    return DecodeThrottle(engine, schedule) if settings.beside_prefill else schedule


def _paced_together(schedulers: list[Scheduler], schedule: Schedule) -> list[SchedulerOutput | None]:
    """DP ranks take each step together, so one rank's long step would hold up the streams of all."""
    streams = [each.streams for each in schedulers]
    for rank, scheduler in enumerate(schedulers):
        scheduler.other_streams = max(streams[:rank] + streams[rank + 1 :])
    return schedule()
