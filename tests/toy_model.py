"""A model without tensors, whose every token depends on all the KV before it, read through the page table.

Any page that is stale, misplaced or shared by mistake changes its output.
"""

import zlib
from array import array
from types import SimpleNamespace

from kvbaton.worker.batching.step import PENDING, Score
from kvbaton.worker.cache.pages import FIRST_PAGE

VOCABULARY = 1000


def _kv(token, before):
    return zlib.crc32(array("q", [token, *before[-1:], len(before)]).tobytes())


def _sample(kv, seed):
    return zlib.crc32(array("q", [seed, *kv]).tobytes()) % VOCABULARY


def reference(prompt, count, seed=0, stop=()):
    kv, output = [], []
    for token in prompt:
        kv.append(_kv(token, kv))
    while len(output) < count and not (output and output[-1] in stop):
        output.append(_sample(kv, seed))
        kv.append(_kv(output[-1], kv))
    return output


def logprob(kv, token):
    return -float(_sample(kv, token))


def kv_of(tokens):
    kv = []
    for token in tokens:
        kv.append(_kv(token, kv))
    return kv


class ToyModel:
    """Both a runner and a pool."""

    def __init__(self, pages, page_size):
        self.page_size = page_size
        self.page_bytes = 8 * page_size
        self.memory = [[-1] * page_size for _ in range(FIRST_PAGE + pages)]
        self.computed_tokens = 0
        self._host, self._tables, self._seeds, self._last = {}, {}, {}, {}

    def run(self, step):
        size = self.page_size
        for page, host_page in step.swap_out:
            self._host[host_page] = self.memory[page][:]
        for page, host_page in step.swap_in:
            self.memory[page] = self._host[host_page][:]
        for seat in step.seats:
            self._tables[seat.slot], self._seeds[seat.slot] = [], seat.sampling.seed
            self._last.pop(seat.slot, None)
        for slot, first, pages, _ in step.page_writes:
            self._tables[slot][first : first + len(pages)] = pages
        sizes = [row.size > 1 for row in step.rows]
        assert sizes == sorted(sizes), "rows of one token come first"
        tokens, sampled = iter(step.tokens), []
        scorings, self.scores = {scoring.row: scoring for scoring in step.scorings}, []
        for index, row in enumerate(step.rows):
            table = self._tables[row.slot]
            kv = [self.memory[table[at // size]][at % size] for at in range(row.start)]
            for at in range(row.start, row.start + row.size):
                token = next(tokens)
                kv.append(_kv(self._last[row.slot] if token == PENDING else token, kv))
                self.memory[table[at // size]][at % size] = kv[-1]
            if row.samples:
                self._last[row.slot] = _sample(kv, self._seeds[row.slot])
            sampled.append(self._last[row.slot] if row.samples else -7)
            if scoring := scorings.get(index):
                targets = enumerate(
                    scoring.known + sampled[-1:] * scoring.sampled, row.start + scoring.offset + 1
                )
                self.scores.append([Score(logprob(kv[:at], token), [], [], []) for at, token in targets])
        self.computed_tokens += len(step.tokens)
        return sampled

    def launch(self, step):
        sampled, scores = self.run(step), self.scores
        return SimpleNamespace(wait=lambda: sampled, scores=lambda: scores, faults=list)

    def read(self, pages):
        return b"".join(array("q", self.memory[page]).tobytes() for page in pages)

    def write(self, pages, data):
        values = array("q", data).tolist()
        for index, page in enumerate(pages):
            self.memory[page] = values[index * self.page_size : (index + 1) * self.page_size]

    def checksums(self, pages):
        return [zlib.crc32(self.read([page])) for page in pages]
