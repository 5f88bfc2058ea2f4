"""A model without tensors, whose every token depends on all the KV before it, read through the page table.

Any page that is stale, misplaced or shared by mistake changes its output. With a KV cache spec that has a
window or a state, it keeps those too, and checks them against the tokens at every step.
"""

import zlib
from array import array
from collections import defaultdict, deque
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from kvbaton.worker.kvcache.allocator import FIRST_PAGE
from kvbaton.worker.kvcache.spec import KVCacheSpec
from kvbaton.worker.protocol.scheduler_output import PENDING, REJECTED, PositionLogprobs, SchedulerOutput

VOCABULARY = 1000
LAYERS = 3
WEIGHTS = 0  # a test changes this to update them


def _checksum(values, start=0):
    return zlib.crc32(array("q", values), start)


def _kv(token, before):
    return _checksum([token, *before[-1:], len(before)], WEIGHTS)


def _sample(kv, seed):
    return _checksum([seed, *kv]) % VOCABULARY


def reference(prompt, count, seed=0, stop=()):
    kv, output = [], []
    for token in prompt:
        kv.append(_kv(token, kv))
    checksum = _checksum([seed, *kv])  # that of `_sample`, extended token by token
    while len(output) < count and not (output and output[-1] in stop):
        output.append(checksum % VOCABULARY)
        kv.append(_kv(output[-1], kv))
        checksum = _checksum(kv[-1:], checksum)
    return output


def logprob(kv, token):
    return -float(_sample(kv, token))


def kv_of(tokens):
    kv = []
    for token in tokens:
        kv.append(_kv(token, kv))
    return kv


class ToyHost:
    def __init__(self, model, pages):
        self._model, self.values = model, np.full((pages, model.page_size), -3, np.int64)

    def pin(self):
        return len(self.values)

    def memory(self):
        return self.values.view(np.uint8)

    def copy(self, pairs, *, save):
        for page, host_page in pairs:
            if save:
                self.values[host_page] = self._model.memory[page]
            else:
                self._model.memory[page] = self.values[host_page].tolist()


class ToyModel:
    """Both a runner and a pool."""

    def __init__(self, pages, kv_spec, host_pages=0):
        self.kv_spec = kv_spec
        page_size = self.page_size = kv_spec.page_size
        self.page_bytes = 8 * page_size
        self.memory = [[-1] * page_size for _ in range(FIRST_PAGE + pages)]
        self.computed_tokens = 0
        self._kv = {}  # for a model without full layers, whose pages hold too little to sample from
        self.host = ToyHost(self, host_pages)
        self._tables, self._seeds, self._last = {}, {}, {}
        self.aside, self._computed_aside = deque(), deque()

    def compute_aside(self):
        """The forward pass of the oldest step aside, at any time that the test likes."""
        self._computed_aside.append((self.run(self.aside.popleft()), self.logprobs))

    def run(self, step):
        if step.aside:
            self.aside.append(SchedulerOutput(rows=step.rows, tokens=step.tokens, logprobs=step.logprobs))
            return self.run(replace(step, aside=0, rows=[], tokens=[], logprobs=[]))
        if step.finishes_aside:
            tokens, self.logprobs = self._computed_aside.popleft()
            return tokens
        if step.layers:  # a sliced step computes nothing until its last slice, which is the worst case
            if step.layers.start == 0:
                self._sliced = replace(step, layers=None)
            self.logprobs = []
            return self.run(self._sliced) if step.layers.stop == LAYERS else []
        size = self.page_size
        ToyHost.copy(self.host, step.swap_out, save=True)
        ToyHost.copy(self.host, step.swap_in, save=False)
        self._copy(step.restores)
        for new_request in step.new_requests:
            self._tables[new_request.slot], self._seeds[new_request.slot] = (
                defaultdict(dict),
                new_request.sampling.seed,
            )
            self._kv[new_request.slot] = None if self.kv_spec.full else kv_of(new_request.tokens)
            self._last.pop(new_request.slot, None)
        for slot, first, pages, group in step.page_writes:
            self._tables[slot][group].update(enumerate(pages, first))
        sizes = [row.size > 1 for row in step.rows]
        assert sizes == sorted(sizes), "rows of one token come first"
        if step.chained:
            step = self._moved_back(step)
        tokens, sampled = iter(step.tokens), []
        by_row, self.logprobs = {wanted.row: wanted for wanted in step.logprobs}, []
        for index, row in enumerate(step.rows):
            table = self._tables[row.slot]
            if self.kv_spec.full:
                kv = [self.memory[table[0][at // size]][at % size] for at in range(row.start)]
            else:
                kv = self._kv[row.slot] = self._kv[row.slot][: row.start]
            assert all(
                self.memory[page][at] == value for page, at, value in self.hybrid_cells(table, kv, len(kv))
            )
            for _ in range(row.size):
                token = next(tokens)
                kv.append(_kv(self._last[row.slot] if token == PENDING else token, kv))
            for at in range(row.start, len(kv)) if self.kv_spec.full else ():
                self.memory[table[0][at // size]][at % size] = kv[at]
            for page, at, value in self.hybrid_cells(table, kv, row.start):
                self.memory[page][at] = value
            if row.samples:
                self._last[row.slot] = _sample(kv, self._seeds[row.slot])
            sampled.append(self._last[row.slot] if row.samples else -7)
            if wanted := by_row.get(index):
                targets = enumerate(
                    wanted.known + sampled[-1:] * wanted.sampled, row.start + wanted.offset + 1
                )
                self.logprobs.append(
                    [PositionLogprobs(logprob(kv[:at], token), [], [], []) for at, token in targets]
                )
        self._copy(step.snapshots)
        for index in range(1, len(step.rows)) if step.num_draft_tokens else ():
            if (
                step.rows[index].slot == step.rows[index - 1].slot
                and step.tokens[index] != sampled[index - 1]
            ):
                sampled[index] = REJECTED
        self._next = {
            row.slot: (row.start + row.size, token)
            for row, token in zip(step.rows, sampled, strict=True)
            if token != REJECTED
        }
        self.computed_tokens += len(step.tokens)
        return sampled

    def _moved_back(self, step):
        rows, tokens, lags = [], [], {}
        for row, token in zip(step.rows, step.tokens, strict=True):
            start, first = self._next[row.slot]
            if row.slot not in lags:
                lags[row.slot], token = row.start - start, first
                kv = [self._read_kv(row.slot, at) for at in range(start)]
            else:  # as a draft model does, propose on the device: right two times in three
                token = _sample(kv, self._seeds[row.slot]) + (kv[-1] % 3 == 0)
            kv.append(_kv(token, kv))
            rows.append(row._replace(start=row.start - lags[row.slot]))
            tokens.append(token)
        return replace(step, rows=rows, tokens=tokens)

    def _read_kv(self, slot, at):
        if not self.kv_spec.full:
            return self._kv[slot][at]
        return self.memory[self._tables[slot][0][at // self.page_size]][at % self.page_size]

    def hybrid_cells(self, table, kv, position):
        """(page, index, value) of the state after `kv`, and of every token from the window of `position` on."""
        kv_spec, size = self.kv_spec, self.page_size
        for group in range(1, kv_spec.state_group):
            for at in range(max(0, position - kv_spec.window + 1), len(kv)):
                yield table[group][at // size], at % size, kv[at] + group
        for index in range(kv_spec.state_pages) if kv else ():
            yield table[kv_spec.state_group][index], 0, kv[-1] - index

    def _copy(self, pairs):
        for source, target in pairs:
            self.memory[target] = self.memory[source][:]

    def launch(self, step):
        sampled, logprobs = self.run(step), self.logprobs
        return SimpleNamespace(wait=lambda: sampled, logprobs=lambda: logprobs, faults=list)

    def read(self, pages, spans=None):
        return b"".join(array("q", self.memory[page]).tobytes() for page in pages)

    def write(self, pages, data, spans=None):
        values = array("q", data).tolist()
        for index, page in enumerate(pages):
            self.memory[page] = values[index * self.page_size : (index + 1) * self.page_size]

    def checksums(self, pages, spans=None):
        return [zlib.crc32(self.read([page])) for page in pages]


def kv_specs(page_size):
    return {
        "full": KVCacheSpec(page_size),
        "sliding": KVCacheSpec(page_size, full=False, window=7, window_groups=1),
        "mixed": KVCacheSpec(page_size, window=6, window_groups=2),
        "recurrent": KVCacheSpec(page_size, state_pages=3),
    }
