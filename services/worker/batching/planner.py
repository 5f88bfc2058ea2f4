"""Decides what each step computes, and owns every page and slot.

There are no prefill or decode phases here. A sequence has tokens that are known and tokens that are
computed, and a step lets the second catch up with the first.
"""

from collections import deque
from dataclasses import dataclass, field
from itertools import count

from ..cache.pages import PageAllocator, pages_for
from ..cache.prefix import PageCache
from .admission import Obstacle, choose_victim, find_obstacle, may_admit, rank
from .sequence import Sequence, State
from .step import PENDING, PageWrite, Row, Scoring, Seat, Step


@dataclass(frozen=True)
class Limits:
    max_running: int
    chunk_tokens: int
    reserve_tokens: int
    host_pages: int
    whole: bool = False  # a prompt cannot be cut into chunks


@dataclass(slots=True)
class Plan:
    """A step in flight, and whose it is."""

    step: Step = field(default_factory=Step)
    sequences: list[Sequence] = field(default_factory=list)  # one for each row
    swapping: list[Sequence] = field(default_factory=list)


class Planner:
    def __init__(self, cache: PageCache, limits: Limits) -> None:
        self.cache = cache
        self.limits = limits
        self.host = PageAllocator(limits.host_pages, first=0)
        # Dicts serve as ordered sets.
        self.prealloc: dict[Sequence, None] = {}
        self.admitted: dict[Sequence, None] = {}  # all that hold pages and a slot, in any state
        self.retracted: dict[Sequence, None] = {}
        self.in_flight: deque[Plan] = deque()
        self.changed: dict[Sequence, None] = {}  # news for the caller, who clears it
        self.retractions = 0
        self.quarantined = 0  # pages that belong to no sequence, and that a read may still land in
        self._slots = list(reversed(range(limits.max_running)))
        self._arrivals = count()

    def add(self, sequence: Sequence) -> None:
        """Queue a sequence whose `end` fits the pool."""
        sequence.arrival = next(self._arrivals)
        self.prealloc[sequence] = None
        if len(self.prealloc) == 1:
            self._admit_new()

    def remove(self, sequence: Sequence) -> None:
        self.prealloc.pop(sequence, None)
        self.retracted.pop(sequence, None)
        sequence.state = State.REMOVED
        self._settle(sequence)

    def extend(self, sequence: Sequence, pages: int) -> bool:
        """Grow a sequence to at least this many pages, if they can be had."""
        missing = pages - len(sequence.pages)
        if missing > self.cache.available:
            return False
        if missing > 0:
            sequence.pages += self.cache.allocate(missing)
        return True

    def take_over(self, sequence: Sequence, tokens: list[int]) -> None:
        """End a transfer: the pages now hold the KV of all these tokens but the last."""
        sequence.tokens = tokens
        sequence.receives = False
        sequence.unscored = len(tokens)
        sequence.computed = sequence.planned = len(tokens) - 1
        self._publish(sequence)
        self._move(sequence, State.WAITING)

    def quarantine(self, sequence: Sequence, pages: list[int]) -> None:
        """Take pages from a sequence whose read is abandoned. They stay out of use until `lift`."""
        unsafe = set(pages)
        sequence.pages = [page for page in sequence.pages if page not in unsafe]
        self.quarantined += len(pages)

    def lift(self, pages: list[int]) -> None:
        self.cache.allocator.give_back(pages)
        self.quarantined -= len(pages)

    def obstacle(self, sequence: Sequence) -> Obstacle | None:
        return find_obstacle(sequence, self.admitted, self.cache, self.quarantined)

    def pause(self, sequence: Sequence) -> None:
        """Stop a resident sequence as soon as only its last token lacks KV."""
        caught_up = sequence.planned == sequence.known - 1
        sequence.pause_at = sequence.known if caught_up else sequence.known + 1

    def plan(self) -> Step | None:
        """The next step, or None if nothing can run until something changes."""
        plan = Plan()
        while not plan.swapping and (victim := choose_victim(self.admitted, self.cache)):
            if self.in_flight:
                return None  # its pages are in use, and those steps may free others
            self._retract(victim, plan)
        if not plan.swapping:
            self._resume(plan)
            self._admit_new()
            self._fill(plan)
        if not (plan.sequences or plan.swapping):
            return None
        self.in_flight.append(plan)
        return plan.step

    def commit(self, tokens: list[int]) -> list[Sequence]:
        """Take the result of the oldest step, one token for each row. Returns the sequences that grew."""
        plan = self.in_flight.popleft()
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
            sequence.computed = row.start + row.size
            if sequence.state is not State.RUNNING:  # it ended while this step was in flight
                self._settle(sequence)
                continue
            if row.size > 1:
                self._publish(sequence)
            if sequence.lent:
                self.changed[sequence] = None
            if row.samples:
                sequence.tokens.append(token)
                grown.append(sequence)
                if len(sequence.tokens) == sequence.max_length or token in sequence.sampling.stop_token_ids:
                    self._move(sequence, State.FINISHED)
        return grown

    def _settle(self, sequence: Sequence) -> None:
        """Free what a retracted or removed sequence holds, once nothing can touch it any more."""
        if sequence.steps or sequence.state not in (State.RETRACTED, State.REMOVED):
            return
        if sequence in self.admitted:
            del self.admitted[sequence]
            valid = min(sequence.computed, len(sequence.tokens))
            self.cache.release(
                sequence.salt, sequence.tokens, valid, sequence.pages, sequence.shared, sequence.marks
            )
            self._slots.append(sequence.slot)
            sequence.pages, sequence.shared, sequence.computed, sequence.planned = [], 0, 0, 0
        if sequence.state is State.REMOVED:
            self._free_host_pages(sequence)

    @property
    def idle(self) -> bool:
        return not (self.prealloc or self.admitted or self.retracted or self.in_flight or self.quarantined)

    def leaks(self) -> dict[str, int]:
        """What an idle planner has lost track of."""
        missing = {
            "pages": self.cache.total - self.cache.available,
            "slots": self.limits.max_running - len(self._slots),
            "host pages": self.host.total - self.host.free,
        }
        return {kind: number for kind, number in missing.items() if number}

    def _admit(self, sequence: Sequence) -> bool:
        """Give a sequence a slot, and pages for every token that it has."""
        if not self._slots:
            return False
        path = self.cache.match(sequence.salt, sequence.reusable, sequence.marks)
        if not may_admit(
            sequence, path, self.admitted, self.cache, self.limits.reserve_tokens, self.quarantined
        ):
            return False
        self.cache.share(path)
        sequence.pages, sequence.shared = path, len(path)
        sequence.computed = sequence.planned = len(path) * self.cache.page_size
        self.extend(sequence, pages_for(min(len(sequence.tokens), sequence.end - 1), self.cache.page_size))
        sequence.slot = self._slots.pop()
        self.admitted[sequence] = None
        self._move(sequence, State.TRANSFER if sequence.receives else State.WAITING)
        return True

    def _admit_new(self) -> None:
        while self.prealloc and not self.retracted and self._admit(sequence := next(iter(self.prealloc))):
            del self.prealloc[sequence]
            if not sequence.receives:
                sequence.cached_tokens = sequence.computed

    def _retract(self, sequence: Sequence, plan: Plan) -> None:
        needed = pages_for(sequence.computed, self.cache.page_size)
        if 0 < needed <= self.host.free:  # if not, it is computed again
            sequence.host_pages, sequence.swapped = self.host.take(needed), sequence.computed
            plan.step.swap_out += zip(sequence.pages, sequence.host_pages, strict=False)
            plan.swapping.append(sequence)
            sequence.steps += 1
        sequence.retractions += 1
        self.retractions += 1
        self.retracted[sequence] = None
        self._move(sequence, State.RETRACTED)
        self._settle(sequence)

    def _resume(self, plan: Plan) -> None:
        while self.retracted:
            sequence = max(self.retracted, key=rank)
            if sequence.steps or not self._admit(sequence):
                return
            del self.retracted[sequence]
            if sequence.swapped > sequence.computed:
                first = sequence.shared
                plan.step.swap_in += zip(sequence.pages[first:], sequence.host_pages[first:], strict=False)
                plan.swapping.append(sequence)
                sequence.steps += 1
                sequence.planned = sequence.swapped
            else:
                self._free_host_pages(sequence)

    def _fill(self, plan: Plan) -> None:
        """Rows of one token go first, so that a long prompt delays running streams by one chunk at most."""
        ready = [each for each in self.admitted if each.resident and each.planned < each.known < each.end]
        ready.sort(key=lambda each: each.known - each.planned > 1)
        budget = self.limits.chunk_tokens
        for sequence in ready:
            size = min(sequence.known - sequence.planned, budget)
            if not size or (size == 1 and plan.step.rows and plan.step.rows[-1].size > 1):
                break
            if self.limits.whole and size < sequence.known:
                break
            if self._add_row(sequence, size, plan):
                budget -= size

    def _add_row(self, sequence: Sequence, size: int, plan: Plan) -> bool:
        step, start, held = plan.step, sequence.planned, len(sequence.pages)
        grows = start + size > held * self.cache.page_size
        if grows and not self.extend(sequence, held + 1):
            return False
        if sequence.state is State.WAITING:
            step.seats.append(
                Seat(
                    sequence.slot,
                    sequence.sampling,
                    sequence.tokens[:],
                    sequence.prompt_length,
                    sequence.extras,
                )
            )
            step.page_writes.append(PageWrite(sequence.slot, 0, sequence.pages[:]))
            self._move(sequence, State.RUNNING)
        elif grows:
            step.page_writes.append(PageWrite(sequence.slot, held, sequence.pages[held:]))
        samples = start + size == sequence.known
        if sequence.logprobs and sequence.unscored <= start + size:
            first, sequence.unscored = sequence.unscored, start + size + 1
            known = sequence.tokens[first : sequence.unscored - samples]
            step.scorings.append(
                Scoring(len(step.rows), first - 1 - start, known, samples, sequence.logprobs)
            )
        step.rows.append(Row(sequence.slot, start, size, samples))
        step.tokens += sequence.tokens[start : start + size] or [PENDING]
        plan.sequences.append(sequence)
        sequence.planned += size
        sequence.pending += samples
        sequence.steps += 1
        return True

    def _publish(self, sequence: Sequence) -> None:
        sequence.shared = self.cache.publish(
            sequence.salt, sequence.tokens, sequence.computed, sequence.pages, sequence.shared, sequence.marks
        )

    def _free_host_pages(self, sequence: Sequence) -> None:
        self.host.give_back(sequence.host_pages)
        sequence.host_pages, sequence.swapped = [], 0

    def _move(self, sequence: Sequence, state: State) -> None:
        sequence.state = state
        self.changed[sequence] = None
