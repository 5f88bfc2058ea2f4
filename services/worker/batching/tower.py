"""Decides when the vision tower encodes which image, and which features the runner keeps. Plain policy.

A row may reach an image only once its features are there. An image that is too much work for one step is encoded in
slices, so streams go on meanwhile. Features stay until their room is needed, and so serve later prompts too.
For an audio tower, each window of a clip counts as an image.
"""

import math
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Collection, Iterator

from ..protocol.scheduler_output import Encode, MultimodalInput, SchedulerOutput, TowerStep
from ..protocol.sequence import Sequence
from ..protocol.tower import TowerSpec


class TowerScheduler:
    """One DP rank's encoder cache, and what is left of the current step's budget for the tower."""

    def __init__(
        self, spec: TowerSpec, admitted: Collection[Sequence], step_tokens: int, *, keep: bool
    ) -> None:
        """`step_tokens` caps a step's budget. Without `keep`, no prompt reuses features."""
        self.spec, self._admitted, self._step_tokens, self._keep = spec, admitted, step_tokens, keep
        self._cached = OrderedDict[bytes, int]()  # tokens by digest, the least recently used first
        self._sliced: bytes | None = None  # it has its room in the cache, but no features yet
        self._done = 0.0  # of that image's work
        self._step, self._budget, self._left = SchedulerOutput(), 0.0, 0.0
        self._used: set[bytes] = set()  # by the step

    def begin(self, step: SchedulerOutput, tokens: float) -> None:
        """The tower may work as long in this step as the decoder would on `tokens`."""
        spec, self._step, self._used = self.spec, step, set()
        self._budget = self._left = max(spec.least_flops, min(tokens, self._step_tokens) * spec.token_flops)
        if self._sliced and not any(
            image.digest == self._sliced for each in self._admitted for image in _images_ahead(each)
        ):
            del self._cached[self._sliced]
            self._sliced = None
        if self._cached and not self._keep:
            self._evict(self._unused())

    def take(self, sequence: Sequence, size: int) -> int:
        """How many of its next `size` tokens have their features in this step."""
        start = sequence.num_scheduled_tokens
        for image in _images_ahead(sequence) if size else ():
            if image.start >= start + size:
                break
            if not self._provide(image):
                return max(0, image.start - start)
            self._cached.move_to_end(image.digest)
            self._used.add(image.digest)
        return size

    def flush(self) -> None:
        self._cached.clear()
        self._sliced = None

    def _provide(self, image: MultimodalInput) -> bool:
        resumes = image.digest == self._sliced
        if image.digest in self._cached and not resumes:
            return True
        work = self.spec.shape.flops(image.length)
        if self._left <= 0 or not (resumes or self._admit(image, work)):
            return False
        before = self._done if resumes else 0.0
        ends, until = before + self._left >= work, before + self._left
        self._left -= work - before
        if not ends:
            self._sliced, self._done = image.digest, until
        elif resumes:
            self._sliced = None
        # Ranks would get the pixels again with each slice.
        encode = Encode(image._replace(data=b"") if resumes else image, math.inf if ends else until)
        earlier = self._step.tower.encodes if self._step.tower else ()
        self._step.tower = TowerStep(frozenset(self._cached), (*earlier, encode))
        return ends

    def _admit(self, image: MultimodalInput, work: float) -> bool:
        """There is memory for one batch of small images, and for the activations of one other image."""
        if self._left < work <= self._budget:  # the next step can take it whole
            return False
        if self._sliced and (work > self._left or image.length > self.spec.batch_tokens):
            return False
        missing, victims = sum(self._cached.values()) + image.length - self.spec.cache_tokens, []
        for digest in self._unused() if missing > 0 else ():
            victims.append(digest)
            if (missing := missing - self._cached[digest]) <= 0:
                break
        if missing > 0:
            self._left = 0  # or later images would take the room as it comes free
            return False
        self._evict(victims)
        self._cached[image.digest] = image.length
        return True

    def _unused(self) -> list[bytes]:
        """All but what this step uses, and the image that each prompt is within or comes to next."""
        wanted = (next(_images_ahead(each), None) for each in self._admitted)
        needed = self._used | {self._sliced} | {image.digest for image in wanted if image}
        return [digest for digest in self._cached if digest not in needed]

    def _evict(self, digests: list[bytes]) -> None:
        for digest in digests:
            del self._cached[digest]


def _images_ahead(sequence: Sequence) -> Iterator[MultimodalInput]:
    """Those with tokens that no step has yet."""
    inputs = sequence.request.extras.mm_inputs if sequence.resident else ()
    first = bisect_right(inputs, sequence.num_scheduled_tokens, key=lambda each: each.stop)
    return (each for each in inputs[first:] if each.needs_tower)
