"""Whether a sequence is split between two workers, for --handoff auto. Plain policy."""

import math
from collections.abc import Callable

from kvbaton.cluster.step_costs import TPOT_SHARE

from .candidates import Candidate, Job, Plan, Reason
from .fleet import WorkerPool, WorkerView

# In the shortest steps of the decode worker:
HANDOFF_STEPS = 2  # what a handoff takes beside its transfer
TURN_STEPS = 10  # the most work of a short turn
# As shares of the TTFT target:
EASY = 0.3  # a first token that comes so soon need not come sooner
SAFE = 0.5  # one that comes so soon is not at risk
WAIT = 0.25  # a sequence waits so long for a worker of the usual role, since a stream slows a prefill worker much
# A decode worker whose streams leave less of its speed needs that as a margin for the TPOT target.
SPARE = 0.3
HURRIED_COST = (
    8  # of a prompt's token on a worker with hurried streams, which it may make miss the TPOT target
)
LAST_CHUNK = 4096  # tokens, which move after the first token has left


def weigh(
    job: Job,
    pool: WorkerPool,
    best: Candidate | None,
    prefill: Candidate | None,
    best_in: Callable[[WorkerPool, Job], Candidate | None],
) -> Plan | None:
    """`best` is of `pool`, which the roles assign, and `prefill` could hand off to it. None leaves it to the roles."""
    group, forecast = job.group, job.forecast
    if not (group.prefill.ready and group.generating.ready):
        return None
    sender = prefill.worker if prefill else group.prefill.ready[0]
    receiver = best.worker if best and pool is group.generating else group.generating.ready[0]
    if not (sender.step_costs and receiver.step_costs):
        return None
    if link_is_slow(sender, receiver, job.need.length):
        reason = Reason.SLOW_LINK
    elif best is None:
        spare = forecast.has_targets and not (pool is group.generating and group.roles_fit)
        if not spare or job.waited < WAIT * forecast.ttft < math.inf:
            return None
        reason = Reason.ROLE_FULL
    elif prefill is None:
        return Plan(job, best, None, Reason.ROLE_FULL) if job.hands_off_to(best.worker) else None
    elif _answer_is_short(job, sender, best, forecast.decode_seconds(best.worker)):
        reason = Reason.SHORT_ANSWER
    elif not _pays(job, prefill, best):
        return Plan(job, best, None, Reason.LOCAL)
    else:
        hurried = _answer_is_short(job, sender, best, forecast.step_limit(receiver.step_costs))
        return Plan(job, best._replace(load=best.load._replace(hurried=hurried)), prefill, Reason.PAYS)
    # Any worker may take the whole sequence, except that one with pipeline stages decodes too slowly.
    other = best_in(
        group.prefill if pool is group.generating else group.generating, job._replace(splits=False)
    )
    options = filter(None, (best, other if other and other.worker.member.peer.pp <= 1 else None))
    whole = min(options, key=_cost_of_whole, default=None)
    return whole and Plan(job, whole, None, reason)


def _cost_of_whole(whole: Candidate) -> tuple[float, int]:
    return whole.cost + HURRIED_COST * whole.work * bool(whole.worker.own.hurried), whole.last_placed


def link_is_slow(prefill: WorkerView, decode: WorkerView, length: int) -> bool:
    """Whether a prompt's KV takes longer to move than to compute. Prefill workers would then wait for their links."""
    return length * _token_seconds(prefill, decode) > prefill.prompt(0, length, 0).seconds


def transfer_seconds(prefill: WorkerView, decode: Candidate, length: int) -> float:
    return (length - decode.reach.host) * _token_seconds(prefill, decode.worker)


def _token_seconds(prefill: WorkerView, decode: WorkerView) -> float:
    """The time to move a token's KV, by the slower of the two workers' measurements. 0 if neither has one."""
    paired = prefill.pair and prefill.pair == decode.pair
    speeds = (each.member.pair_link_speed if paired else each.member.link_speed for each in (prefill, decode))
    return decode.member.page_bytes / decode.member.page_size / min(filter(None, speeds), default=math.inf)


def _answer_is_short(job: Job, prefill: WorkerView, decode: Candidate, step: float) -> bool:
    """Whether it has too few such steps to make up for the gap after its first token, within the TPOT target."""
    forecast, costs = job.forecast, decode.worker.step_costs
    if not costs or forecast.step_limit(costs) == math.inf:
        return False
    last_chunk = transfer_seconds(prefill, decode, min(job.need.length, decode.reach.host + LAST_CHUNK))
    gap = last_chunk + HANDOFF_STEPS * costs.step_seconds(1) + step
    return (job.new_tokens - 1) * max(forecast.tpot - step, (1 - TPOT_SHARE) * forecast.tpot) < gap


def _pays(job: Job, prefill: Candidate, decode: Candidate) -> bool:
    """Whether the sequence is better split than run on the decode worker alone."""
    forecast, length, sender, receiver = job.forecast, job.need.length, prefill.worker, decode.worker
    assert receiver.step_costs
    step, work = receiver.step_costs.step_seconds(1), decode.prompt.seconds
    local = forecast.first_token(receiver, decode.prompt)
    easy = local <= EASY * forecast.ttft
    if easy and decode.work < length / 2 and work <= TURN_STEPS * step:
        return False
    # Pages move while the prompt is computed, on links that other handoffs use too.
    moved = max(sender.link_seconds, receiver.link_seconds) + transfer_seconds(sender, decode, length)
    split = max(forecast.first_token(sender, prefill.prompt), moved) + HANDOFF_STEPS * step
    if forecast.tpot == math.inf:  # then every stream's wait for the prompt counts
        return split < local + work * receiver.streams / receiver.dp
    if receiver.own.hurried:  # a prompt here would fill its steps up to the target
        return True
    if forecast.sharing(receiver).prefill_speed < SPARE and split <= SAFE * forecast.ttft < math.inf:
        return True
    # Busy prefill workers are kept for the prompts that need their speed.
    return split < local and not (easy and sender.prompts and forecast.ttft < math.inf)
