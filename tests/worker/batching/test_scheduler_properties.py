"""Random arrivals, aborts, handoffs and flushes against the real scheduler, builders and KV cache manager."""

import random
from collections import Counter, defaultdict, deque
from types import SimpleNamespace

import pytest

from kvbaton.cluster.step_costs import Division
from kvbaton.worker.batching.batch_builder import BatchBuilder, Limits
from kvbaton.worker.batching.layerwise import LayerwiseBuilder
from kvbaton.worker.batching.pacing import Pace, Pacing
from kvbaton.worker.batching.scheduler import ModelRunnerOutput, Scheduler
from kvbaton.worker.batching.side_by_side import SideBySideBuilder
from kvbaton.worker.kvcache.allocator import FIRST_PAGE
from kvbaton.worker.kvcache.radix_cache import RadixCache
from kvbaton.worker.protocol.scheduler_output import LateMask, LogprobsParams, MaskResult, Sampling
from kvbaton.worker.protocol.sequence import SequenceState
from kvbaton.worker.speculative.policy import SpeculativeBuilder
from tests.toy_model import LAYERS, ToyModel, kv_of, kv_specs, logprob, reference
from tests.worker.batching.scheduling import new_manager, new_sequence, take_back

STOP = frozenset(range(15))
HYBRID = 10**6  # in place of a page's index in its sequence


class World:
    """Plays the device, whose steps run some time after they are scheduled, and the peers."""

    def __init__(self, seed, kind):
        self.rng = rng = random.Random(seed)
        self.size, self.pages = rng.choice([1, 2, 4]), rng.randint(6, 30)
        self.kv_spec = kv_spec = kv_specs(self.size)[kind]
        self.pages += kv_spec.hybrid_pages_to_reach(99) * rng.randint(kv_spec.full, 3)
        slots, chunk = rng.randint(1, 8), rng.choice([1, 3, 8, 64])
        reserve, host = rng.choice([0, 0, 2, 50]), rng.choice([0, 5, 99])
        overlaps, slice_tokens = (rng.random() < 0.8, rng.choice([0, 1, 2])) if seed % 2 else (True, 0)
        drafts = self.drafts = rng.randint(1, 5) if seed % 2 and not kv_spec.state_pages else 0
        cache = RadixCache(self.pages, kv_spec, keep=rng.random() < 0.8, lookahead=int(seed % 4 == 1))
        kv = self.kv = new_manager(cache, slots=slots, reserve=reserve, host=host, chunk=chunk)
        pacing = Pacing(3, 9, 12, growth=0.05) if seed % 3 == 0 and not slice_tokens else Pacing()
        limits = Limits(chunk, overlaps=overlaps, pacing=pacing)
        self.layerwise = LayerwiseBuilder(kv, limits, LAYERS, slice_tokens) if slice_tokens else None
        builder = self.layerwise or BatchBuilder(kv, limits)
        if kind == "full" and seed % 4 == 2:
            builder, divided = (
                SideBySideBuilder(kv, limits),
                Pace(rng.choice([2, 9]), Division(8, (), 0, 1, 2)),
            )
            builder.pace = lambda *_: divided if rng.random() < 0.7 else Pace(rng.choice([3, 99]))
        if drafts:
            backoff = SimpleNamespace(should_speculate=lambda _: rng.random() < 0.7, observe=lambda *_: None)
            builder = SpeculativeBuilder(builder, self.propose, drafts, backoff, chains=seed % 4 == 1)
        self.scheduler = Scheduler(kv, builder)
        self.model, self.copies = ToyModel(self.pages, kv_spec, host), kv.copies
        self.copies.scheduler, self.copies.model = self.scheduler, self.model
        self.host, self.first_pages, self.prompts = self.copies.connector.host, {}, []
        self.save_speed = rng.choice([0.03, 0.5])
        self.depth = rng.choice([1, 2, 3])
        self.launched, self.results = deque(), deque()
        self.live, self.reads = {}, []
        self.finishes, self.seen = Counter(), Counter()
        self.logprobs, self.received = defaultdict(list), {}
        self.arrived, self.tenants = 0, "aaab" if seed % 5 < 2 else [""]

    def propose(self, sequence, most):
        right = self.live[sequence][len(sequence.tokens) :] + [50] * most
        return [token + (self.rng.random() < 0.3) for token in right[: self.rng.randint(0, most)]]

    def arrive(self):
        rng, capacity = self.rng, self.kv_spec.longest(self.pages, self.pages * self.size)
        if capacity < 4:
            return
        length = rng.randint(1, capacity // 2)
        stem = rng.choice([[], [100] * 40, [100] * 5 + [200] * 35])
        prompt = (stem[: rng.randint(0, 40)] + [rng.randrange(20, 30) for _ in range(length)])[:length]
        if self.prompts and rng.random() < 0.4:  # the next turn, long after the pool has evicted the last
            prompt = (rng.choice(self.prompts) + prompt)[: capacity // 2]
        length = len(prompt)
        self.prompts = [*self.prompts[-4:], prompt]
        kind = rng.choice(["local", "local", "receive", "send"])
        sequence = new_sequence(
            prompt,
            rng.choice([rng.randint(length + 2, capacity), capacity]) - length,  # as with no max_tokens
            name=str(self.arrived),
            sampling=Sampling(seed=self.arrived, stop_token_ids=STOP, grammar=rng.random() < 0.2),
            priority=rng.randint(0, 2),
            tenant=self.tenants[self.arrived % len(self.tenants)],
            multi_sequence=self.arrived % 3 == 0,
            salt=rng.choice("ab"),
            logprobs=LogprobsParams() if self.arrived % 4 == 1 else None,
            first_logprob=1 + self.arrived % length,
            receiving=kind == "receive",
            sending=kind == "send",
        )
        self.live[sequence] = prompt + reference(
            prompt, sequence.request.max_length - length, self.arrived, STOP
        )
        self.arrived += 1
        self.scheduler.add(sequence)

    def end(self, sequence):
        assert sequence.tokens == self.live.pop(sequence)[: len(sequence.tokens)]
        self.finishes[sequence.request.id] += 1
        if sequence in self.reading():
            self.kv.quarantine(
                sequence, sequence.kv.pages[self.first_pages[sequence] :] + sequence.hybrid.pages
            )
        self.seen["abort in a load"] += any(load.sequence is sequence for load in self.copies.loads)
        self.scheduler.remove(sequence)

    def reading(self):
        return [sequence for sequence, _, _ in self.reads]

    def land_read(self):
        """A read lands whether or not its sequence is still wanted."""
        sequence, pages, tokens = self.reads[index := self.rng.randrange(len(self.reads))]
        if sequence.num_steps_in_flight:  # a receiver waits for its load from host memory
            return
        del self.reads[index]
        kv = kv_of(tokens[:-1])
        for index, page in pages:
            self.model.memory[page] = (kv[index * self.size :] + [-5] * self.size)[: self.size]
        for page, at, value in self.hybrid_cells([page for index, page in pages if index == HYBRID], kv):
            self.model.memory[page][at] = value
        if sequence.state is SequenceState.REMOVED:
            self.seen["late read"] += 1
            self.scheduler.lift_quarantine([page for _, page in pages])
        elif tokens[-1] in STOP:
            self.end(sequence)
        else:
            self.received[sequence] = len(tokens)
            self.scheduler.finish_handoff(sequence, tokens)

    def hybrid_cells(self, pages, kv):
        """What the hybrid pages must hold when they are handed off."""
        kv_spec, first = self.kv_spec, self.kv_spec.first_block(len(kv))
        state, groups = kv_spec.state_pages, kv_spec.window_groups
        table = {1 + group: dict(enumerate(pages[state + group :: groups], first)) for group in range(groups)}
        return self.model.hybrid_cells(table | {kv_spec.state_group: pages}, kv, len(kv))

    def peers_act(self):
        self.seen["transfer beside a pool filler"] += any(
            self.kv_spec.pages(each.end - 1) + other.num_pages > self.pages
            for other in self.live
            if other.state is SequenceState.TRANSFER
            for each in self.live
            if each.resident and not each.transfer.sending
        )
        for sequence in list(self.live):
            receives = sequence.state is SequenceState.TRANSFER and sequence.transfer.receiving
            if receives and sequence not in self.reading():
                first = self.copies.connector.load_ahead(sequence, self.kv.most_blocks(sequence))
                self.first_pages[sequence] = first
                pages = list(enumerate(sequence.kv.pages))[first:] + [
                    (HYBRID, page) for page in sequence.hybrid.pages
                ]
                self.reads.append((sequence, pages, self.live[sequence][: len(sequence.tokens) + 1]))
            elif sequence.state is SequenceState.FINISHED:
                assert sequence.tokens == self.live[sequence]
                self.check_logprobs(sequence)
                self.seen["finished"] += 1
                self.end(sequence)
            elif sequence.paused:
                held = [value for page in sequence.kv.pages for value in self.model.memory[page]]
                kv = kv_of(sequence.tokens[:-1])
                assert held[: sequence.num_computed_tokens] == kv * self.kv_spec.full
                # It may still hold pages that it took for rejected draft tokens. The sender leaves those out.
                spare = self.kv_spec.window_groups * -(-self.drafts // self.size)
                assert len(sequence.hybrid.pages) <= self.kv_spec.hybrid_pages_to_reach(len(kv) + 1) + spare
                assert all(
                    self.model.memory[page][at] == value
                    for page, at, value in self.hybrid_cells(sequence.hybrid.pages, kv)
                )
                if self.rng.random() < 0.2:  # the handoff fails, and it goes on here
                    take_back(self.scheduler, sequence)
                else:
                    self.seen["handed off"] += 1
                    self.end(sequence)

    def check_logprobs(self, sequence):
        """Each position that was computed here is reported once, in order."""
        if sequence.request.logprobs:
            tokens, kv = sequence.tokens, kv_of(sequence.tokens)
            positions = range(self.received.get(sequence, sequence.request.first_logprob), len(tokens))
            assert self.logprobs[sequence] == [(at, logprob(kv[:at], tokens[at])) for at in positions]
            self.seen["logprobs"] += 1

    def engine_acts(self):
        rng = self.rng
        if len(self.scheduler.in_flight) < self.depth and (step := self.scheduler.schedule()):
            assert len(step.tokens) <= self.scheduler.builder.limits.chunk_tokens
            self.launched.append(step)
            self.seen["swap in"] += bool(step.swap_in)
            self.seen["restore"] += bool(step.restores)
            self.seen["drafts"] += step.num_draft_tokens
            self.seen["chained"] += step.chained
            self.seen["slices"] += bool(step.layers)
            self.seen["aside"] += bool(step.aside)
            self.seen["beside one aside"] += bool(step.rows and self.scheduler.aside and not step.aside)
        if self.launched and rng.random() < 0.7:
            tokens = self.model.run(step := self.launched.popleft())
            if not step.aside:
                self.results.append((tokens, self.model.logprobs))
        if self.model.aside and rng.random() < 0.2:
            self.model.compute_aside()
            next(each for each in self.scheduler.aside if not each.computed).computed = True
        if self.results and rng.random() < 0.7:
            notices = list(self.mask_notices(batch := self.scheduler.in_flight[0]))
            self.scheduler.shares.charge(batch.sequences, batch.step.rows, self.arrived)
            result = self.scheduler.update_from_output(ModelRunnerOutput(*self.results.popleft(), notices))
            for sequence, position, found in result.logprobs:
                self.logprobs[sequence] += enumerate((each.logprob for each in found), position)

    def copier_acts(self):
        """A save reads its pages at any time, even after they have gone to another sequence."""
        copies, rng = self.copies, self.rng
        copies.connector.saver.run_ahead()
        if copies.saves and rng.random() < self.save_speed:
            self.seen["eviction in a save"] += (
                not copies.saves[0].keys.keys() <= copies.connector.saver.saving.keys()
            )
            copies.end_save()
        if copies.loads and rng.random() < 0.1 and copies.loads[0].sequence in self.live:
            self.end(copies.loads[0].sequence)
        if copies.loads and rng.random() < 0.3:
            self.seen["load"] += 1
            copies.end_load(rng.randrange(len(copies.loads)))

    def mask_notices(self, batch):
        rng = self.rng
        for index, (sequence, _) in enumerate(batch.mask_requests):
            if sequence.resident and rng.random() < 0.5:
                self.seen["masks ahead"] += 1
                yield MaskResult(index, rng.choice([0, 0, 0, 1]))
        for index, (sequence, row) in enumerate(zip(batch.sequences, batch.step.rows, strict=True)):
            waited_for = (
                row.samples and sequence.request.sampling.grammar and not sequence.masks.num_quick_needed
            )
            if waited_for and sequence.state is SequenceState.RUNNING and rng.random() < 0.2:
                self.seen["late mask"] += 1
                take_back(self.scheduler, sequence)
                yield LateMask(index)

    def disturb(self):
        rng = self.rng
        if rng.random() < 0.2:
            self.arrive()
        if rng.random() < 0.005:
            self.kv.cache.flush()
            self.host.flush()
        if self.live and rng.random() < 0.04:
            sequence = rng.choice(list(self.live))
            if sequence.resident and not sequence.transfer.sending and rng.random() < 0.5:  # a migration
                sequence.transfer.sending = True
                self.scheduler.pause(sequence)
            else:
                self.end(sequence)

    def check_ownership(self):
        cache, admitted = self.kv.cache, self.scheduler.admitted
        private = [
            page for each in admitted for page in each.kv.pages[each.kv.num_shared :] + each.hybrid.pages
        ]
        shared = {page for each in admitted for page in each.kv.pages[: each.kv.num_shared]}
        late = [
            page for each, pages, _ in self.reads if each.state is SequenceState.REMOVED for _, page in pages
        ]
        batches = [*self.scheduler.in_flight, self.scheduler._next, self.layerwise and self.layerwise.sliced]
        kept = {*cache.snapshots.idle, *(each for batch in filter(None, batches) for each in batch.snapshots)}
        everything = [
            *(page for each in kept for page in each.pages),
            *late,
            *private,
            *shared,
            *cache._idle,
            *cache.allocator.free_pages(),
        ]
        assert sorted(everything) == list(range(FIRST_PAGE, FIRST_PAGE + self.pages))
        host, kept = self.host, self.copies.connector._kept.values()
        on_host = [*host.allocator.free_pages(), *host._idle, *host._users]
        on_host += [page for each in kept for page in each.swapped]
        on_host += [page for save in self.copies.saves for page in save.keys.values()]
        assert sorted(on_host) == list(range(host.total))
        assert len({each.kv.slot for each in admitted}) == len(admitted)
        for each in admitted:
            assert len(each.kv.pages) >= self.kv_spec.full_pages(each.num_scheduled_tokens)

    def tick(self):
        self.engine_acts()
        self.copier_acts()
        if self.rng.random() < 0.6:
            self.peers_act()
        if self.reads and self.rng.random() < 0.05:
            self.land_read()
        self.check_ownership()


@pytest.mark.parametrize("seeds", [range(60), pytest.param(range(60, 300), marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", kv_specs(1))
def test_every_request_ends_once_with_the_right_tokens_and_nothing_leaks(kind, seeds):
    seen = Counter()
    for seed in seeds:
        world = World(seed, kind)
        for _ in range(150):
            world.disturb()
            world.tick()
        for _ in range(20_000):
            if world.scheduler.idle and not world.reads:
                break
            world.tick()
        assert world.scheduler.idle, f"seed {seed} is deadlocked"
        assert not world.scheduler.mask_wait.sequences
        assert world.finishes == Counter(map(str, range(world.arrived)))
        assert (world.kv.leaks(), world.kv.reservations.quarantined) == ({}, 0)
        assert not world.host._users
        seen += world.seen + Counter(preemptions=world.scheduler.num_preemptions)
    assert all(
        seen[event] > 5
        for event in ("finished", "handed off", "late read", "swap in", "preemptions", "slices", "logprobs")
    ), seen
    assert seen["transfer beside a pool filler"] > 100 or kind == "sliding"
    assert all(seen[event] > 2 for event in ("load", "abort in a load", "eviction in a save")), seen
    assert (seen["aside"] > 50) == (seen["beside one aside"] > 50) == (kind == "full"), seen
    assert seen["late mask"] > 20 and seen["masks ahead"] > 100
    assert (seen["restore"] > 5) == (kind != "full")
    assert (seen["drafts"] > 100) == (seen["chained"] > 20) == (kind != "recurrent")
