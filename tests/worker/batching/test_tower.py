import math
import random

from kvbaton.worker.batching.tower import TowerScheduler
from kvbaton.worker.protocol.scheduler_output import Extras, MultimodalInput
from kvbaton.worker.protocol.sequence import SequenceState
from kvbaton.worker.protocol.tower import TowerShape, TowerSpec
from tests.worker.batching.scheduling import Bench

# An image of n tokens is as much work as n + n * n / 6 tokens of the decoder.
SPEC = TowerSpec(
    TowerShape(1, 1, 1, 1), 100, 20, cache_tokens=200, token_bytes=1, token_flops=24, least_flops=0
)


class Images(Bench):
    """Checks each step as a runner would take it, and notes the images that it starts to encode."""

    def __init__(self, chunk=64, keep=True):
        super().__init__(2000, chunk=chunk, slots=32)
        self.scheduler.tower = TowerScheduler(SPEC, self.kv.admitted, chunk, keep=keep)
        self.started, self.features, self.paused, self.lengths, self.inputs = [], set(), None, {}, {}

    def show(self, *images, text=2):
        """Each image is a name and its tokens, and comes after some text."""
        inputs, at = [], text
        for name, length in images:
            inputs.append(MultimodalInput(at, length, "pixels", b"data", name.encode()))
            self.lengths[name.encode()], at = length, at + length + text
        return self.add(at, 1, extras=Extras(mm_inputs=tuple(inputs)))

    def step(self):
        step = super().step()
        if step.tower:
            assert sum(map(self.lengths.get, step.tower.kept)) <= SPEC.cache_tokens
            self.features &= step.tower.kept
            self.paused = self.paused if self.paused in step.tower.kept else None
            for image, until in step.tower.encodes:
                self.started += [image.digest.decode()] * bool(image.data)
                if not image.data or until < math.inf or image.length > SPEC.batch_tokens:
                    assert image.data or self.paused == image.digest
                    self.paused = None if until == math.inf else image.digest
                if until == math.inf:
                    self.features.add(image.digest)
        self.inputs |= {each.slot: each.extras.mm_inputs for each in step.new_requests}
        for slot, start, size, _ in step.rows:
            assert {
                each.digest for each in self.inputs[slot] if each.start < start + size and start < each.stop
            } <= self.features
        return step

    def finish(self):
        self.run_until(lambda: self.scheduler.idle)


def test_streams_and_short_prompts_go_on_while_a_large_image_is_encoded():
    bench = Images()
    stream = bench.add(3, 500)
    bench.step()
    large, steps = bench.show(("large", 100)), 0
    bench.step()
    short = bench.show(("small", 4))
    while large.num_scheduled_tokens <= 2:
        step, steps = bench.step(), steps + 1
        assert step.rows[0].slot == stream.kv.slot
    assert steps == (100 + 100 * 100 // 6) // 64 and short.state is SequenceState.REMOVED
    assert bench.started == ["large", "small"]


def test_a_step_may_hold_nothing_but_a_slice():
    bench = Images()
    bench.show(("large", 100), text=0)
    step = bench.step()
    assert not step.rows and step.tower.encodes[0].until == 64 * 24
    bench.finish()


def test_features_serve_later_prompts_until_their_room_is_needed_or_a_flush():
    bench = Images()
    for text, names in enumerate(("ab", "bc", "a"), 1):  # each has another prefix
        bench.show(*((name, 90) for name in names), text=text)
        bench.finish()
    assert bench.started == list("abca")
    bench.scheduler.tower.flush()
    bench.show(("a", 90), text=7)
    bench.finish()
    assert bench.started == list("abcaa")


def test_without_a_prefix_cache_nothing_is_reused():
    bench = Images(keep=False)
    for _ in range(2):
        bench.show(("a", 90))
        bench.finish()
        bench.add(5, 1)
        bench.finish()
    assert bench.started == ["a", "a"]


def test_an_image_in_a_cached_prefix_is_neither_encoded_nor_sent_to_the_ranks():
    bench = Images()
    first = bench.show(("a", 30), text=8)
    bench.finish()
    bench.scheduler.tower.flush()
    bench.add(first.tokens, 1, extras=first.request.extras)
    step = bench.step()
    assert not step.tower and not step.new_requests[0].extras.mm_inputs[0].data


def test_any_mix_of_images_and_aborts_ends_within_the_cache():
    for seed in range(30):
        dice = random.Random(seed)
        bench, images = (
            Images(dice.choice([16, 64, 512])),
            [(str(at), dice.randint(1, 100)) for at in range(9)],
        )
        for _ in range(12):
            shown = bench.show(*dice.choices(images, k=dice.randint(1, 3)), text=dice.randint(1, 9))
            for _ in range(dice.randrange(8)):
                if not bench.scheduler.idle:
                    bench.step()
            if dice.random() < 0.2:
                bench.scheduler.remove(shown)
            if dice.random() < 0.1:
                bench.scheduler.tower.flush()
        bench.finish()
        assert bench.started and not bench.kv.leaks()
