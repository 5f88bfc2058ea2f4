"""Decides what each step computes, and owns every page and slot.

There are no prefill or decode phases here. A sequence has tokens that are known and tokens that are
computed, and a step lets the second catch up with the first.
"""

from collections import deque
from itertools import chain, count

from ..kvcache import hybrid
from ..kvcache.allocator import PageAllocator
from ..kvcache.radix_cache import RadixCache
from ..kvcache.snapshots import Snapshot
from ..protocol.scheduler_output import REJECTED, SchedulerOutput
from ..protocol.sequence import Sequence, SequenceState
from ..speculative.policy import Speculation
from .admission import Claims, choose_victim, rank, wanted_pages
from .batch_builder import (
    Limits,
    Plan,
    fill,
    fill_with_guesses,
    may_chain,
    ready_ones,
    room_for_guesses,
    unscore,
)
from .layerwise import LayerwisePrefill
from .mask_wait import Probation, asks_for


class Scheduler:
    def __init__(self, cache: RadixCache, limits: Limits, speculation: Speculation | None = None) -> None:
        self.cache = cache
        self.speculation = speculation
        self.limits = limits
        self.host = PageAllocator(limits.host_pages, first=0)
        # Dicts serve as ordered sets.
        self.prealloc: dict[Sequence, None] = {}
        self.admitted: dict[Sequence, None] = {}  # all that hold pages and a slot, in any state
        self.retracted: dict[Sequence, None] = {}
        self.in_flight: deque[Plan] = deque()
        self.changed: dict[Sequence, None] = {}  # news for the caller, who clears it
        self.probation = Probation()
        self.retractions = 0
        self.quarantined = 0  # pages that belong to no sequence, and that a read may still land in
        self._slots = list(reversed(range(limits.max_running)))
        self._arrivals = count()
        self._wide_first = False
        self._restores: list[tuple[Sequence, Snapshot]] = []  # for the next step
        self._turns = LayerwisePrefill(limits)
        self._claims: Claims | None = None  # kept for one step, which many arrivals share

    def add(self, sequence: Sequence) -> None:
        """Queue a sequence whose `end` fits the pool."""
        sequence.arrival = next(self._arrivals)
        self.prealloc[sequence] = None
        if len(self.prealloc) == 1:
            self._admit_new()

    def remove(self, sequence: Sequence) -> None:
        self.prealloc.pop(sequence, None)
        self.retracted.pop(sequence, None)
        sequence.state = SequenceState.REMOVED
        self._settle(sequence)

    def extend(self, held: list[int], pages: int) -> bool:
        """Grow a sequence's pages or tail to at least this many, if they can be had."""
        missing = pages - len(held)
        if missing > self.cache.available:
            return False
        if missing > 0:
            held += self.cache.allocate(missing)
        return True

    def take_over(self, sequence: Sequence, tokens: list[int]) -> None:
        """End a transfer: the pages now hold the KV of all these tokens but the last."""
        sequence.tokens = tokens
        sequence.receives = False
        sequence.unscored = len(tokens)
        sequence.computed = sequence.planned = len(tokens) - 1
        sequence.tail_from = self.cache.kv_spec.first_block(sequence.computed)
        self._publish(sequence)
        self._move(sequence, SequenceState.WAITING)
        self.probation.note_arrival(sequence)

    def lend(self, sequence: Sequence) -> None:
        sequence.lent = True

    def take_back(self, sequence: Sequence) -> None:
        """A lent sequence goes on here after all."""
        sequence.lent, sequence.pause_at = False, None
        self._claims = None  # its reserve is no longer cut short by the pause

    def quarantine(self, sequence: Sequence, pages: list[int]) -> None:
        """Take pages from a sequence whose read is abandoned. They stay out of use until `lift`."""
        unsafe = set(pages)
        sequence.pages = [page for page in sequence.pages if page not in unsafe]
        sequence.tail = [page for page in sequence.tail if page not in unsafe]
        self.quarantined += len(pages)

    def lift(self, pages: list[int]) -> None:
        self.cache.allocator.give_back(pages)
        self.quarantined -= len(pages)

    def blocked_by_quarantine(self, sequence: Sequence) -> bool:
        """Whether it cannot go on until a read ends, which may be never. One that runs needs no reserve."""
        reserve = 0 if sequence.resident else self.limits.reserve_tokens
        return wanted_pages(sequence, reserve, self.cache.kv_spec) > self.cache.total - self.quarantined

    def can_spare(self, sequence: Sequence, longest: int) -> bool:
        """Whether this sequence could hold its pages for any time, and still leave room for any other."""
        kv_spec, total = self.cache.kv_spec, self.cache.total
        other = kv_spec.pages(longest) + kv_spec.least_tail(longest)  # with a snapshot to start from
        both = kv_spec.pages(sequence.end) + other + kv_spec.headroom(total)
        return self.idle and self.limits.max_running > 1 and both <= total - self.quarantined

    def pause(self, sequence: Sequence) -> None:
        """Stop a resident sequence as soon as only its last token lacks KV."""
        caught_up = sequence.planned == sequence.known - 1
        sequence.pause_at = sequence.known if caught_up else sequence.known + 1

    def distrust(self, sequence: Sequence) -> None:
        """A step in flight may have given it wrong KV, which no other sequence must get."""
        sequence.cacheable = False
        self.cache.snapshots.flush()

    def rewind(self, sequence: Sequence) -> None:
        """Its mask was late, so the steps in flight give it nothing. It resumes from the prefix cache."""
        unscore(sequence, self.in_flight)
        self.probation.note_late(sequence)
        self.retracted[sequence] = None
        self._move(sequence, SequenceState.RETRACTED)

    def plan(self, *, may_guess: bool = True) -> SchedulerOutput | None:
        """The next step, or None if nothing can run until something changes."""
        step = self._plan(may_guess)
        if self.probation.sequences and (unmasked := self.probation.unmasked()):
            if not (step or self.in_flight):
                self.in_flight.append(Plan(step := SchedulerOutput()))
            if step:
                self.in_flight[-1].asked, step.mask_asks = asks_for(unmasked)
        return step

    def _ready(self) -> list[Sequence]:
        ready = ready_ones(self.admitted, self.limits, self._wide_first)
        return self.probation.cleared(ready) if self.probation.sequences else ready

    def _plan(self, may_guess: bool) -> SchedulerOutput | None:
        if self.in_flight and self.in_flight[-1].speculative:
            return self._chain()
        if step := self._take_turns():
            return step
        plan = Plan()
        while not (plan.swapping or self._restores) and (victim := choose_victim(self.admitted, self.cache)):
            if self.in_flight:
                return None  # its pages are in use, and those steps may free others
            self._retract(victim, plan)
        if not plan.swapping:
            self._resume(plan)
            self._admit_new()
            self._restore(plan)
            self._fill(plan, may_guess)
            for sequence in plan.seated:
                self._move(sequence, SequenceState.RUNNING)
        if self._turns.halted:
            return self._take_turns()
        if not (plan.sequences or plan.swapping):
            return None
        self._wide_first = not self._wide_first
        self.in_flight.append(plan)
        return plan.step

    def _fill(self, plan: Plan, may_guess: bool) -> None:
        ready, source = self._ready(), self.speculation if may_guess else None
        most = room_for_guesses(ready, source.most, self.cache, self.limits) if source else 0
        if source and most and source.wanted(len(ready)):
            if not self.in_flight:
                fill_with_guesses(plan, ready, most, source, self.cache)
            return
        if not plan.swapping and self._turns.worth_it(ready):
            streams = set(self._turns.streams(ready))
            fill(plan, [each for each in ready if each not in streams], self.cache, self.limits)
            if plan.sequences:
                self._turns.begin(plan)
                return
        fill(plan, ready, self.cache, self.limits)

    def _chain(self) -> SchedulerOutput | None:
        """More guesses for the sequences of the step in flight, if there is nothing else to do."""
        source, before = self.speculation, set(self.in_flight[-1].sequences)
        if not (source and source.chains) or len(self.in_flight) > 1:
            return None
        self._admit_new()
        ready = self._ready()
        most = room_for_guesses(ready, source.most, self.cache, self.limits)
        if self.retracted or self._restores or not (most and source.wanted(len(ready))):
            return None
        if not all(each in before and may_chain(each, most) for each in ready):
            return None
        self.in_flight.append(plan := Plan(SchedulerOutput(chained=True)))
        fill_with_guesses(plan, ready, most, source, self.cache)
        return plan.step

    def _take_turns(self) -> SchedulerOutput | None:
        """While a step is halted, nothing else may move pages: only streams that have theirs go on."""
        turns, plan = self._turns, Plan()
        if turns.streams_next and not (self._restores or choose_victim(self.admitted, self.cache)):
            fill(plan, turns.streams(self._ready()), self.cache, self.limits)
        turns.streams_next, step = False, plan.step
        if not plan.sequences:
            if not turns.halted:
                return None
            plan, step = turns.next()
        self.in_flight.append(plan)
        return step

    def commit(self, tokens: list[int]) -> list[Sequence]:
        """Take the result of the oldest step, one token for each row. Returns the sequence of each new token."""
        plan, self._claims = self.in_flight.popleft(), None
        for snapshot in plan.snapshots:
            self.cache.snapshots.let_go(snapshot)
        for sequence in plan.swapping:
            sequence.steps -= 1
            if sequence.resident:
                sequence.computed = max(sequence.computed, sequence.swapped)
                self._free_host_pages(sequence)
                self.changed[sequence] = None
            self._settle(sequence)
        grown = []
        for sequence, row, token in zip(plan.sequences, plan.step.rows, tokens, strict=True):
            sequence.steps -= 1
            sequence.pending -= row.samples
            if token == REJECTED and plan.step.guesses:
                sequence.planned -= 1
                for following in self.in_flight:
                    following.lags[sequence] += 1
                sequence.unscored = min(sequence.unscored, sequence.planned + 1)
                self._settle(sequence)
                continue
            sequence.computed = row.start + row.size - (plan.lags[sequence] if plan.lags else 0)
            if sequence.state is not SequenceState.RUNNING:  # it ended while this step was in flight
                self._settle(sequence)
                continue
            if row.size > 1:
                self._publish(sequence)
            if sequence.tail:
                hybrid.slide(sequence, self.cache)
            if sequence.lent:
                self.changed[sequence] = None
            if row.samples:
                sequence.tokens.append(token)
                grown.append(sequence)
                if len(sequence.tokens) == sequence.max_length or token in sequence.sampling.stop_token_ids:
                    self._move(sequence, SequenceState.FINISHED)
        return grown

    def _settle(self, sequence: Sequence) -> None:
        """Free what a retracted or removed sequence holds, once nothing can touch it any more."""
        if sequence.steps or sequence.state not in (SequenceState.RETRACTED, SequenceState.REMOVED):
            return
        if sequence in self.admitted:
            del self.admitted[sequence]
            self.probation.sequences.pop(sequence, None)
            valid = min(sequence.computed, len(sequence.tokens)) if sequence.cacheable else 0
            self.cache.release(
                sequence.salt, sequence.tokens, valid, sequence.pages, sequence.shared, sequence.mm_hashes
            )
            self.cache.allocator.give_back(sequence.tail)
            self._slots.append(sequence.slot)
            sequence.tail, sequence.snapshots_at = [], []
            sequence.pages, sequence.shared, sequence.computed, sequence.planned = [], 0, 0, 0
        if sequence.state is SequenceState.REMOVED:
            self._free_host_pages(sequence)

    @property
    def idle(self) -> bool:
        """Pages may still be in quarantine."""
        return not (self.prealloc or self.admitted or self.retracted or self.in_flight)

    @property
    def has_prompts(self) -> bool:
        """Whether its next step may hold a row of several tokens."""
        everyone = chain(self.prealloc, self.retracted, self.admitted)
        return any(
            each.known - each.planned > 1 and not each.receives and each.known < each.end for each in everyone
        )

    def leaks(self) -> dict[str, int]:
        """What an idle planner has lost track of."""
        missing = {
            "pages": self.cache.total - self.cache.available - self.quarantined,
            "slots": self.limits.max_running - len(self._slots),
            "host pages": self.host.total - self.host.free,
        }
        return {kind: number for kind, number in missing.items() if number}

    def _admit(self, sequence: Sequence) -> bool:
        """Give a sequence a slot, and pages for every token that it has."""
        if not self._slots:
            return False
        cache, kv_spec = self.cache, self.cache.kv_spec
        hit = hybrid.find_hit(sequence, cache)
        if hit.snapshot and not self.admitted and not self._fits(sequence, hit):
            hit = hybrid.Hit([], 0)  # the pool is too small for it and its copy
        if not self._fits(sequence, hit):
            return False
        cache.share(hit.path)
        sequence.pages, sequence.shared = hit.path, len(hit.path)
        sequence.computed = sequence.planned = hit.tokens
        if hit.snapshot:
            cache.snapshots.use(hit.snapshot)
            self._restores.append((sequence, hit.snapshot))
            sequence.steps += 1
        tokens, start = min(len(sequence.tokens), sequence.end - 1), sequence.swapped or hit.tokens
        self.extend(sequence.pages, kv_spec.full_pages(tokens))
        if kv_spec.has_tail:
            sequence.tail_from = kv_spec.first_block(start)
            self.extend(sequence.tail, kv_spec.least_tail(tokens))
            if not (sequence.receives or sequence.swapped):
                hybrid.choose_snapshots(sequence, cache, self.limits.chunk_tokens)
        sequence.slot = self._slots.pop()
        self.admitted[sequence] = None
        self._move(sequence, SequenceState.TRANSFER if sequence.receives else SequenceState.WAITING)
        self.probation.note_arrival(sequence)
        if self._claims:
            self._claims.add(sequence)
        return True

    def _fits(self, sequence: Sequence, hit: hybrid.Hit) -> bool:
        """Kept claims still hold what has been given up since, so only fresh ones may refuse."""
        if self._claims and self._claims.allow(sequence, hit):
            return True
        self._claims = Claims(self.admitted, self.cache, self.limits.reserve_tokens)
        return self._claims.allow(sequence, hit)

    def _admit_new(self) -> None:
        while self.prealloc and not self.retracted and self._admit(sequence := next(iter(self.prealloc))):
            del self.prealloc[sequence]
            if not sequence.receives:
                sequence.cached_tokens = sequence.computed

    def _retract(self, sequence: Sequence, plan: Plan) -> None:
        pages = self._filled(sequence, sequence.computed)
        if sequence.computed and len(pages) <= self.host.free:  # if not, it is computed again
            sequence.host_pages, sequence.swapped = self.host.take(len(pages)), sequence.computed
            plan.step.swap_out += zip(pages, sequence.host_pages, strict=True)
            plan.swapping.append(sequence)
            sequence.steps += 1
        sequence.retractions += 1
        self.retractions += 1
        self.retracted[sequence] = None
        self._move(sequence, SequenceState.RETRACTED)
        self._settle(sequence)

    def _resume(self, plan: Plan) -> None:
        while self.retracted:
            sequence = max(self.retracted, key=rank)
            if sequence.steps or not self._admit(sequence):
                return
            del self.retracted[sequence]
            if sequence.swapped > sequence.computed or (sequence.swapped and sequence.tail):
                pairs = zip(self._filled(sequence, sequence.swapped), sequence.host_pages, strict=True)
                plan.step.swap_in += list(pairs)[sequence.shared :]
                plan.swapping.append(sequence)
                sequence.steps += 1
                sequence.planned = sequence.swapped
            else:
                self._free_host_pages(sequence)

    def _filled(self, sequence: Sequence, tokens: int) -> list[int]:
        kv_spec = self.cache.kv_spec
        return (
            sequence.pages[: kv_spec.full_pages(tokens)] + sequence.tail[: kv_spec.tail_pages(tokens, tokens)]
        )

    def _restore(self, plan: Plan) -> None:
        for sequence, snapshot in self._restores:
            plan.step.restores += zip(snapshot.pages, sequence.tail, strict=False)
            plan.swapping.append(sequence)
            plan.snapshots.append(snapshot)
        self._restores.clear()

    def _publish(self, sequence: Sequence) -> None:
        sequence.shared = self.cache.publish(
            sequence.salt,
            sequence.tokens,
            sequence.computed,
            sequence.pages,
            sequence.shared,
            sequence.mm_hashes,
        )

    def _free_host_pages(self, sequence: Sequence) -> None:
        self.host.give_back(sequence.host_pages)
        sequence.host_pages, sequence.swapped = [], 0

    def _move(self, sequence: Sequence, state: SequenceState) -> None:
        sequence.state = state
        self.changed[sequence] = None
