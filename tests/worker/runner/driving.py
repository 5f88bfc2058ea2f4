"""Drives a Runner the way the planner does."""

import random

import pytest
import torch

from kvbaton.checkpoint import open_checkpoint
from kvbaton.settings import WorkerSettings
from kvbaton.worker.batching.step import PENDING, Extras, PageWrite, Row, Sampling, Seat, Step
from kvbaton.worker.cache.pages import FIRST_PAGE, pages_for
from kvbaton.worker.runner import runner as runners

GREEDY, PLAIN = Sampling(), Extras()
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def open_runner(folder, **options):
    options = {"device": "cpu", "kv_tokens": 2048, "max_running": 8, "chunk_tokens": 512} | options
    settings = WorkerSettings(model=str(folder), kvstore="unused:1", **options)
    return runners.open_runner(settings, open_checkpoint(settings, weights=not settings.random_weights))


def random_tokens(length, seed=0, vocabulary=320):
    return random.Random(seed).choices(range(vocabulary), k=length)


class Driver:
    """Gives sequences scattered pages of a pool that is full of NaN."""

    def __init__(self, runner):
        self.runner = runner
        runner.pool.tensor[FIRST_PAGE:] = torch.nan
        self.free = random.Random(0).sample(range(FIRST_PAGE, len(runner.pool.tensor)), runner.pool.pages)
        self.pages, self.computed, self.seats = {}, {}, []

    def seat(self, slot, tokens, sampling=GREEDY, prompt_length=None, extras=PLAIN):
        self.seats.append(Seat(slot, sampling, list(tokens), prompt_length or len(tokens), extras))
        self.free += self.pages.get(slot, [])
        self.pages[slot], self.computed[slot] = [], 0

    def step(self, chunks, samples=True):
        """chunks: the next tokens of each slot, those with one token first."""
        step, self.seats = Step(seats=self.seats), []
        for slot, tokens in chunks.items():
            step.rows.append(Row(slot, self.computed[slot], len(tokens), samples))
            step.tokens += tokens
            self.computed[slot] += len(tokens)
            held = self.pages[slot]
            if missing := pages_for(self.computed[slot], self.runner.pool.page_size) - len(held):
                step.page_writes.append(PageWrite(slot, len(held), [self.free.pop() for _ in range(missing)]))
                held += step.page_writes[-1].pages
        return step


def continuation(driver, slot, known, sampling, count, prompt_length=None, extras=PLAIN):
    """Sample `count` tokens with two steps in flight. Returns them, and the faults of each step."""
    driver.seat(slot, known, sampling, prompt_length, extras)
    launch = driver.runner.launch
    launch(driver.step({slot: known[:2]}, samples=False))
    steps = [launch(driver.step({slot: known[2:]}))]
    steps += [launch(driver.step({slot: [PENDING]})) for _ in range(count - 1)]
    return [step.wait()[0] for step in steps], [step.faults() for step in steps]


def logits_on_a_schedule(runner, sequences, schedule, extras=None):
    """Yield (slot, position, logits) for each row. A schedule's step is {slot: number of tokens}."""
    driver = Driver(runner)
    for slot, tokens in enumerate(sequences):
        driver.seat(slot, tokens, extras=extras[slot] if extras else PLAIN)
    for sizes in schedule:
        chunks = {slot: sequences[slot][driver.computed[slot] :][:size] for slot, size in sizes.items()}
        for slot, logits in zip(chunks, runner.logits(driver.step(chunks)), strict=True):
            yield slot, driver.computed[slot] - 1, logits.float().cpu()
