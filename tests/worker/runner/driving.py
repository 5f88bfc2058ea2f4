"""Drives a runner the way the batch scheduler does."""

import random
from itertools import cycle, product

import pytest
import torch

from kvbaton.checkpoint.checkpoint import open_checkpoint
from kvbaton.config.settings import WorkerSettings
from kvbaton.worker.forward.cuda_graphs import CudaGraphs, graph_shapes
from kvbaton.worker.kvcache.allocator import FIRST_PAGE, pages_for
from kvbaton.worker.protocol.scheduler_output import (
    PENDING,
    Extras,
    NewRequestData,
    PageWrite,
    Row,
    Sampling,
    SchedulerOutput,
)
from kvbaton.worker.startup import builder as runners
from kvbaton.worker.startup.runners import open_runner as open_any_runner

GREEDY, PLAIN = Sampling(), Extras()
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def open_runner(folder, only=None, **options):
    """With `only`, a GPU captures just these shapes and skips its warm-up."""
    options = {"device": "cpu", "kv_tokens": 2048, "max_running": 8, "chunk_tokens": 512} | options
    settings = WorkerSettings(model=str(folder), kvstore="unused:1", **options)
    checkpoint = open_checkpoint(settings, weights=not settings.random_weights)
    return (
        runners.DecoderRunner(settings, checkpoint, only) if only else open_any_runner(settings, checkpoint)
    )


def random_tokens(length, seed=0, vocabulary=320):
    return random.Random(seed).choices(range(vocabulary), k=length)


class Driver:
    """Gives sequences scattered pages of a pool that is full of NaN. Pages that leave a window get NaN again."""

    def __init__(self, runner):
        self.runner, self.kv_spec = runner, runner.kv_spec
        runner.pool.tensor[FIRST_PAGE:] = torch.nan
        self.free = random.Random(0).sample(range(FIRST_PAGE, len(runner.pool.tensor)), runner.pool.pages)
        self.pages, self.computed, self.new_requests = {}, {}, []
        self.hybrid_pages = {}  # by slot: {(group, index): page}
        self._writes, self._restores = [], []

    def new_request(self, slot, tokens, sampling=GREEDY, prompt_length=None, extras=PLAIN):
        self.new_requests.append(
            NewRequestData(slot, sampling, list(tokens), prompt_length or len(tokens), extras)
        )
        self.free += [*self.pages.get(slot, []), *self.hybrid_pages.get(slot, {}).values()]
        self.pages[slot], self.hybrid_pages[slot], self.computed[slot] = [], {}, 0

    def step(self, chunks, samples=True):
        """chunks: the next tokens of each slot, those with one token first."""
        step = SchedulerOutput(
            new_requests=self.new_requests, page_writes=self._writes, restores=self._restores
        )
        self.new_requests, self._writes, self._restores = [], [], []
        for slot, tokens in chunks.items():
            start, held, hybrid = self.computed[slot], self.pages[slot], self.hybrid_pages[slot]
            step.rows.append(Row(slot, start, len(tokens), samples))
            step.tokens += tokens
            self.computed[slot] += len(tokens)
            if missing := self.kv_spec.full_pages(self.computed[slot]) - len(held):
                step.page_writes.append(PageWrite(slot, len(held), [self.free.pop() for _ in range(missing)]))
                held += step.page_writes[-1].pages
            cells = self._cells(start, self.computed[slot])
            for cell in hybrid.keys() - cells:
                self.runner.pool.tensor[hybrid[cell]] = torch.nan
                self.free.insert(0, hybrid.pop(cell))
            for group, index in (cell for cell in cells if cell not in hybrid):
                hybrid[group, index] = self.free.pop()
                step.page_writes.append(PageWrite(slot, index, [hybrid[group, index]], group))
        return step

    def snapshot(self, step, slot):
        """Have `step`, which ends the slot's row on a page's end, leave what `restore` needs."""
        computed = self.computed[slot]
        assert computed % self.kv_spec.page_size == 0
        hybrid = {cell: self.free.pop() for cell in self._cells(computed, computed)}
        step.snapshots += [(self.hybrid_pages[slot][cell], page) for cell, page in hybrid.items()]
        return computed, list(self.pages[slot]), hybrid

    def restore(self, slot, snapshot):
        """Let a sequence that was just added continue from a snapshot, as after a prefix hit."""
        self.computed[slot], shared, hybrid = snapshot
        self.pages[slot] = list(shared)
        self._writes.append(PageWrite(slot, 0, shared))
        for (group, index), source in hybrid.items():
            self.hybrid_pages[slot][group, index] = page = self.free.pop()
            self._restores.append((source, page))
            self._writes.append(PageWrite(slot, index, [page], group))

    def _cells(self, computed, planned):
        kv_spec = self.kv_spec
        blocks = range(kv_spec.first_block(computed), pages_for(planned, kv_spec.page_size))
        windows = [(1 + group, block) for group in range(kv_spec.window_groups) for block in blocks]
        return windows + [(kv_spec.state_group, index) for index in range(kv_spec.state_pages)]


def pad_steps(runner):
    """Pad the steps of a runner without graphs as graphs would."""
    runner.steps.graphs.shapes = graph_shapes(8, runner.chunk_tokens)


def imitate_graphs(monkeypatch):
    """Have runners on a CPU warm up as on a GPU. A replay calls what was captured, which gets nothing but its shape."""

    def capture(self, shapes, adapters, pad, run):
        self.shapes = shapes
        for shape, adapted in product(shapes, (False, True)[: 1 + adapters]):
            pad(shape)
            run(shape, adapted)
        self.replay = lambda shape, adapted: run(shape, adapted) if shape in shapes else None

    def start(self, *arguments, start=runners.DecoderRunner.__init__, **options):
        start(self, *arguments, **options)
        self._warm_up()

    monkeypatch.setattr(CudaGraphs, "capture", capture)
    monkeypatch.setattr(runners.DecoderRunner, "__init__", start)


def check_logits(runner, oracle, length=100, tolerance=1e-4):
    """Compare with `oracle`, a `transformers` model or a function from tokens [1, n] to logits [1, n, vocabulary].

    Whole, in odd chunks, token by token, in mixed batches, on a used slot, and twice from one snapshot.
    """
    page_size = runner.pool.page_size
    cut = length * 2 // 3 // page_size * page_size
    sequences = [random_tokens(length, seed, runner.config.vocabulary) for seed in range(5)]
    for late in sequences[3:]:
        late[:cut] = sequences[1][:cut]
    with torch.no_grad():
        expected = [getattr(out, "logits", out)[0] for out in (oracle(torch.tensor([s])) for s in sequences)]
    driver, owners = Driver(runner), {}

    def new_request(slot, owner):
        owners[slot] = owner
        driver.new_request(slot, sequences[owner])

    def run(sizes, snapshot_of=None):
        chunks = {
            slot: sequences[owners[slot]][driver.computed[slot] :][:size] for slot, size in sizes.items()
        }
        chunks = {slot: chunks[slot] for slot in sorted(chunks, key=lambda s: len(chunks[s])) if chunks[slot]}
        step = driver.step(chunks)
        snapshot = None if snapshot_of is None else driver.snapshot(step, snapshot_of)
        for slot, logits in zip(chunks, runner.logits(step), strict=True):
            where = f"sequence {owners[slot]} at {driver.computed[slot] - 1}, in a step of {sizes}"
            torch.testing.assert_close(
                logits.float().cpu(),
                expected[owners[slot]][driver.computed[slot] - 1],
                atol=tolerance,
                rtol=tolerance,
                msg=lambda text, where=where: f"{where}: {text}",
            )
        return snapshot

    for slot in range(3):
        new_request(slot, slot)
    run({0: length})
    new_request(0, 0)
    for size in cycle([2, 1, 3, 17, 1, 5, max(41, length // 3)]):
        if driver.computed[1] + size >= cut:
            break
        run({0: 1, 1: size, 2: 7})
    snapshot = run({0: 1, 1: cut - driver.computed[1]}, snapshot_of=1)
    run({1: 9})
    for slot in (3, 4):
        new_request(slot, slot)
        driver.restore(slot, snapshot)
    run({1: 1, 3: 1, 4: 11})
    run({2: max(1, length - page_size - 4 - driver.computed[2])})
    for _ in range(page_size + 4):
        run({0: 1, 2: 1, 3: 1})
    run({0: 1})
    run(dict.fromkeys(range(5), length))


def continuation(driver, slot, known, sampling, count, prompt_length=None, extras=PLAIN):
    """Sample `count` tokens with two steps in flight. Returns them, and the faults of each step."""
    driver.new_request(slot, known, sampling, prompt_length, extras)
    launch = driver.runner.launch
    launch(driver.step({slot: known[:2]}, samples=False))
    steps = [launch(driver.step({slot: known[2:]}))]
    steps += [launch(driver.step({slot: [PENDING]})) for _ in range(count - 1)]
    return [step.wait()[0] for step in steps], [step.faults() for step in steps]


def logits_on_a_schedule(runner, sequences, schedule, extras=None):
    """Yield (slot, position, logits) for each row. A schedule's step is {slot: number of tokens}."""
    driver = Driver(runner)
    for slot, tokens in enumerate(sequences):
        driver.new_request(slot, tokens, extras=extras[slot] if extras else PLAIN)
    for sizes in schedule:
        chunks = {slot: sequences[slot][driver.computed[slot] :][:size] for slot, size in sizes.items()}
        for slot, logits in zip(chunks, runner.logits(driver.step(chunks)), strict=True):
            yield slot, driver.computed[slot] - 1, logits.float().cpu()
