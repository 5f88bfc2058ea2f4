"""Random arrivals, aborts, handoffs and flushes against the real planner, admission and cache."""

import random
from collections import Counter, deque
from dataclasses import replace
from types import SimpleNamespace

import pytest

from kvbaton.worker.batching.scheduler import Limits, Scheduler
from kvbaton.worker.kvcache.allocator import FIRST_PAGE
from kvbaton.worker.kvcache.radix_cache import RadixCache
from kvbaton.worker.protocol.scheduler_output import Sampling
from kvbaton.worker.protocol.sequence import Sequence, SequenceState
from tests.toy_model import LAYERS, ToyModel, kv_of, kv_specs, reference

STOP = frozenset(range(15))
TAIL = 10**6  # in place of a page's index in its sequence


class World:
    """Plays the device, whose steps run some time after they are planned, and the peers."""

    def __init__(self, seed, kind):
        self.rng = rng = random.Random(seed)
        self.size, self.pages = rng.choice([1, 2, 4]), rng.randint(6, 30)
        self.kv_spec = kv_spec = kv_specs(self.size)[kind]
        self.pages += kv_spec.least_tail(99) * rng.randint(kv_spec.full, 3)
        limits = Limits(
            rng.randint(1, 8), rng.choice([1, 3, 8, 64]), rng.choice([0, 0, 2, 50]), rng.choice([0, 5, 99])
        )
        speculation = None
        if seed % 2:
            limits = replace(
                limits, overlaps=rng.random() < 0.8, layers=LAYERS, layerwise_tokens=rng.choice([0, 1, 2])
            )
            if not kv_spec.state_pages:
                speculation = SimpleNamespace(
                    most=rng.randint(1, 5),
                    chains=seed % 4 == 1,
                    wanted=lambda _: rng.random() < 0.7,
                    guess=self.guess,
                )
        cache = RadixCache(self.pages, kv_spec, keep=rng.random() < 0.8, lookahead=int(seed % 4 == 1))
        self.scheduler = Scheduler(cache, limits, speculation)
        self.model = ToyModel(self.pages, kv_spec)
        self.depth = rng.choice([1, 2, 3])
        self.launched, self.results = deque(), deque()
        self.live, self.reads = {}, []
        self.endings, self.seen = Counter(), Counter()
        self.arrived = 0

    def guess(self, sequence, most):
        right = self.live[sequence][len(sequence.tokens) :] + [50] * most
        return [token + (self.rng.random() < 0.3) for token in right[: self.rng.randint(0, most)]]

    def arrive(self):
        rng, capacity = self.rng, self.kv_spec.longest(self.pages, self.pages * self.size)
        if capacity < 4:
            return
        length = rng.randint(1, capacity // 2)
        stem = rng.choice([[], [100] * 40, [100] * 5 + [200] * 35])
        prompt = (stem[: rng.randint(0, 40)] + [rng.randrange(20, 30) for _ in range(length)])[:length]
        kind = rng.choice(["local", "local", "receive", "lend"])
        sequence = Sequence(
            str(self.arrived),
            prompt[:],
            length,
            rng.choice([rng.randint(length + 2, capacity), capacity]),  # as with no max_tokens
            Sampling(seed=self.arrived, stop_token_ids=STOP, grammar=rng.random() < 0.2),
            priority=rng.randint(0, 2),
            wide=self.arrived % 3 == 0,
            salt=rng.choice("ab"),
            receives=kind == "receive",
            lent=kind == "lend",
            pause_at=length + 1 if kind == "lend" else None,
        )
        self.live[sequence] = prompt + reference(prompt, sequence.max_length - length, self.arrived, STOP)
        self.arrived += 1
        self.scheduler.add(sequence)

    def end(self, sequence):
        assert sequence.tokens == self.live.pop(sequence)[: len(sequence.tokens)]
        self.endings[sequence.request_id] += 1
        if sequence in self.reading():
            self.scheduler.quarantine(sequence, sequence.pages[sequence.shared :] + sequence.tail)
        self.scheduler.remove(sequence)

    def reading(self):
        return [sequence for sequence, _, _ in self.reads]

    def land_read(self):
        """A read lands whether or not its sequence is still wanted."""
        sequence, pages, tokens = self.reads.pop(self.rng.randrange(len(self.reads)))
        kv = kv_of(tokens[:-1])
        for index, page in pages:
            self.model.memory[page] = (kv[index * self.size :] + [-5] * self.size)[: self.size]
        for page, at, value in self.tail_cells([page for index, page in pages if index == TAIL], kv):
            self.model.memory[page][at] = value
        if sequence.state is SequenceState.REMOVED:
            self.seen["late read"] += 1
            self.scheduler.lift([page for _, page in pages])
        elif tokens[-1] in STOP:
            self.end(sequence)
        else:
            self.scheduler.take_over(sequence, tokens)

    def tail_cells(self, tail, kv):
        """What a tail must hold when it is handed off."""
        kv_spec, first = self.kv_spec, self.kv_spec.first_block(len(kv))
        state, groups = kv_spec.state_pages, kv_spec.window_groups
        table = {1 + group: dict(enumerate(tail[state + group :: groups], first)) for group in range(groups)}
        return self.model.tail_cells(table | {kv_spec.state_group: tail}, kv, len(kv))

    def peers_act(self):
        self.seen["transfer beside a pool filler"] += any(
            self.kv_spec.pages(each.end - 1) + other.held > self.pages
            for other in self.live
            if other.state is SequenceState.TRANSFER
            for each in self.live
            if each.resident and not each.pinned
        )
        for sequence in list(self.live):
            if sequence.state is SequenceState.TRANSFER and sequence not in self.reading():
                pages = list(enumerate(sequence.pages))[sequence.shared :] + [
                    (TAIL, page) for page in sequence.tail
                ]
                self.reads.append((sequence, pages, self.live[sequence][: len(sequence.tokens) + 1]))
            elif sequence.state is SequenceState.FINISHED:
                assert sequence.tokens == self.live[sequence]
                self.seen["finished"] += 1
                self.end(sequence)
            elif sequence.paused:
                held = [value for page in sequence.pages for value in self.model.memory[page]]
                kv = kv_of(sequence.tokens[:-1])
                assert held[: sequence.computed] == kv * self.kv_spec.full
                assert len(sequence.tail) <= self.kv_spec.least_tail(len(kv) + 1)
                assert all(
                    self.model.memory[page][at] == value
                    for page, at, value in self.tail_cells(sequence.tail, kv)
                )
                if self.rng.random() < 0.2:  # the handoff fails, and it goes on here
                    self.scheduler.take_back(sequence)
                else:
                    self.seen["handed off"] += 1
                    self.end(sequence)

    def engine_acts(self):
        rng = self.rng
        if len(self.scheduler.in_flight) < self.depth and (step := self.scheduler.plan()):
            assert len(step.tokens) <= self.scheduler.limits.chunk_tokens
            self.launched.append(step)
            self.seen["swap in"] += bool(step.swap_in)
            self.seen["restore"] += bool(step.restores)
            self.seen["guesses"] += step.guesses
            self.seen["chained"] += step.chained
            self.seen["turns"] += bool(step.layers)
        if self.launched and rng.random() < 0.7:
            self.results.append(self.model.run(self.launched.popleft()))
        if self.results and rng.random() < 0.7:
            self.masks_come(self.scheduler.in_flight[0])
            self.scheduler.commit(self.results.popleft())

    def masks_come(self, plan):
        rng, scheduler = self.rng, self.scheduler
        for sequence, length in plan.asked:
            if sequence.resident and rng.random() < 0.5:
                self.seen["masks ahead"] += 1
                scheduler.probation.note_mask(sequence, length, rng.choice([0, 0, 0, 1]))
        for sequence, row in zip(plan.sequences, plan.step.rows, strict=True):
            waited_for = row.samples and sequence.sampling.grammar and not sequence.probation
            if waited_for and sequence.state is SequenceState.RUNNING and rng.random() < 0.2:
                self.seen["late mask"] += 1
                scheduler.take_back(sequence)
                scheduler.rewind(sequence)

    def disturb(self):
        rng = self.rng
        if rng.random() < 0.2:
            self.arrive()
        if rng.random() < 0.005:
            self.scheduler.cache.flush()
        if self.live and rng.random() < 0.04:
            sequence = rng.choice(list(self.live))
            if sequence.resident and not sequence.lent and rng.random() < 0.5:  # a migration
                self.scheduler.lend(sequence)
                self.scheduler.pause(sequence)
            else:
                self.end(sequence)

    def check_ownership(self):
        cache, admitted = self.scheduler.cache, self.scheduler.admitted
        private = [page for each in admitted for page in each.pages[each.shared :] + each.tail]
        shared = {page for each in admitted for page in each.pages[: each.shared]}
        late = [
            page for each, pages, _ in self.reads if each.state is SequenceState.REMOVED for _, page in pages
        ]
        kept = {*cache.snapshots.idle, *(each for _, each in self.scheduler._restores)}
        plans = filter(None, [*self.scheduler.in_flight, self.scheduler._turns.halted])
        kept.update(each for plan in plans for each in plan.snapshots)
        everything = [
            *(page for each in kept for page in each.pages),
            *late,
            *private,
            *shared,
            *cache._idle,
            *cache.allocator.free_pages(),
        ]
        assert sorted(everything) == list(range(FIRST_PAGE, FIRST_PAGE + self.pages))
        assert len({each.slot for each in admitted}) == len(admitted)
        for each in admitted:
            assert len(each.pages) >= self.kv_spec.full_pages(each.planned)

    def turn(self):
        self.engine_acts()
        if self.rng.random() < 0.6:
            self.peers_act()
        if self.reads and self.rng.random() < 0.05:
            self.land_read()
        self.check_ownership()


@pytest.mark.parametrize("kind", kv_specs(1))
def test_every_request_ends_once_with_the_right_tokens_and_nothing_leaks(kind):
    seen = Counter()
    for seed in range(150):
        world = World(seed, kind)
        for _ in range(150):
            world.disturb()
            world.turn()
        for _ in range(20_000):
            if world.scheduler.idle and not world.reads:
                break
            world.turn()
        assert world.scheduler.idle, f"seed {seed} is deadlocked"
        assert not world.scheduler.probation.sequences
        assert world.endings == Counter(map(str, range(world.arrived)))
        assert (world.scheduler.leaks(), world.scheduler.quarantined) == ({}, 0)
        seen += world.seen + Counter(retractions=world.scheduler.retractions)
    assert all(
        seen[event] > 5
        for event in ("finished", "handed off", "late read", "swap in", "retractions", "turns")
    ), seen
    assert seen["transfer beside a pool filler"] > 100 or kind == "sliding"
    assert seen["late mask"] > 20 and seen["masks ahead"] > 100
    assert (seen["restore"] > 5) == (kind != "full")
    assert (seen["guesses"] > 100) == (seen["chained"] > 20) == (kind != "recurrent")
