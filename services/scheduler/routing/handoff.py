"""Whether a handoff pays, for --handoff auto. Plain policy."""

import math

from .candidates import Candidate, Job
from .fleet import WorkerView

# In the shortest steps of the decode worker:
HANDOFF_STEPS = 2  # what a handoff takes beside its transfer
TURN_STEPS = 10  # the most work of a short turn
EASY = 0.3  # of the TTFT target: a first token that comes so soon need not come sooner


def token_seconds(prefill: WorkerView, decode: WorkerView) -> float:
    """The time to move a token's KV, by the slower of the two workers' measurements. 0 if neither has one."""
    paired = prefill.pair and prefill.pair == decode.pair
    speeds = (each.member.pair_link_speed if paired else each.member.link_speed for each in (prefill, decode))
    return decode.member.page_bytes / decode.member.page_size / min(filter(None, speeds), default=math.inf)


def transfer_seconds(prefill: WorkerView, decode: Candidate, length: int) -> float:
    return (length - decode.reach.host) * token_seconds(prefill, decode.worker)


def link_is_slow(prefill: WorkerView, decode: WorkerView, length: int) -> bool:
    """Whether a prompt's KV takes longer to move than to compute. Prefill workers would then wait for their links."""
    return length * token_seconds(prefill, decode) > prefill.prompt(0, length, 0).seconds


def handoff_pays(job: Job, prefill: Candidate, decode: Candidate) -> bool:
    """Whether the sequence is better split than run on the decode worker alone."""
    forecast, length, sender, receiver = job.forecast, job.need.length, prefill.worker, decode.worker
    assert receiver.step_costs
    step = receiver.step_costs.step_seconds(1)
    local = forecast.first_token(receiver, decode.prompt)
    if local <= EASY * forecast.ttft:
        if decode.work < length / 2 and decode.prompt.seconds <= TURN_STEPS * step:
            return False
        if forecast.ttft < math.inf and sender.prompts:
            return False  # prefill workers are kept for the prompts that need their speed
    # Pages move while the prompt is computed, on links that other handoffs use too.
    moved = max(sender.link_seconds, receiver.link_seconds) + transfer_seconds(sender, decode, length)
    split = max(forecast.first_token(sender, prefill.prompt), moved) + HANDOFF_STEPS * step
    # Under a TPOT target the worker's pacing protects its streams. Otherwise each of them waits for the prompt.
    stall = receiver.streams / receiver.dp * decode.prompt.seconds if forecast.tpot == math.inf else 0
    return split < local + stall
