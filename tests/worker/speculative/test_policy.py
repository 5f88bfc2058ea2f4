import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvbaton.worker.batching.batch_builder import Limits
from kvbaton.worker.batching.scheduler import Scheduler
from kvbaton.worker.kvcache.radix_cache import RadixCache
from kvbaton.worker.kvcache.spec import KVCacheSpec
from kvbaton.worker.protocol.sequence import Sequence
from kvbaton.worker.speculative.policy import Speculation, look_up
from tests.toy_model import LAYERS, ToyModel


# The bytes of these tokens also match across the tokens' edges.
@given(st.lists(st.sampled_from([0, 1, 256, 65536]), min_size=2, max_size=30), st.integers(1, 5))
def test_a_look_up_continues_the_latest_longest_match(tokens, count):
    sequence = Sequence("r", tokens[:1], 1, 99)
    look_up(sequence, count)
    sequence.tokens = tokens
    ends = [
        end
        for n in (4, 3, 2)
        for end in range(len(tokens) - 1, n - 1, -1)
        if tokens[end - n : end] == tokens[-n:]
    ]
    assert look_up(sequence, count) == ((tokens[ends[0] :] * count)[:count] if ends else [])


def share_with_guesses(policy, sequences, gain, cost):
    choices = []
    for _ in range(1280):
        choices.append(guessing := policy.wanted(sequences))
        policy.note(
            guessing, sequences, sequences * (gain if guessing else 1), 0.005 * (cost if guessing else 1)
        )
    return sum(choices[640:]) / 640


def test_it_backs_off_where_acceptance_or_the_batch_makes_a_loss_and_comes_back():
    policy = Speculation(3, drafted=True)
    assert share_with_guesses(policy, 1, gain=2.0, cost=1.3) > 0.9
    assert share_with_guesses(policy, 30, gain=2.0, cost=2.5) < 0.1
    assert share_with_guesses(policy, 1, gain=1.1, cost=1.3) < 0.1
    assert share_with_guesses(policy, 1, gain=2.0, cost=1.3) > 0.9
    assert share_with_guesses(Speculation(3, drafted=True, backs_off=False), 1, 1.0, 9) == pytest.approx(1)


def test_layerwise_prefill_starves_no_sequence_that_comes_with_one_token_left():
    limits = Limits(99, 64, 0, 0, layers=LAYERS, layerwise_tokens=8)
    scheduler, model = Scheduler(RadixCache(9999, KVCacheSpec(4)), limits), ToyModel(9999, KVCacheSpec(4))
    short = [Sequence(name, [1], 1, 999) for name in ("running", "late")]
    scheduler.add(short[0])
    for turn in range(60):
        scheduler.add(Sequence(str(turn), [turn] * 64, 64, 65))
        if turn == 10:
            scheduler.add(short[1])
        scheduler.commit(model.run(scheduler.plan()))
    assert all(len(each.tokens) > 15 for each in short)
