import pytest

from kvbaton.worker.batching.batch_builder import BatchBuilder
from kvbaton.worker.protocol.scheduler_output import Sampling
from kvbaton.worker.speculative.policy import SpeculativeBuilder, propose_on_device, schedule_in_lockstep
from tests.toy_model import reference
from tests.worker.batching.scheduling import Bench


def speculating():
    """Its draft tokens are all 0, and so nearly always wrong."""
    return Bench(
        99,
        builder=lambda *given: SpeculativeBuilder(
            BatchBuilder(*given), propose_on_device, 3, None, chains=True
        ),
    )


def test_without_backoff_every_decode_step_has_drafts_and_wrong_ones_change_nothing():
    bench = speculating()
    sequence = bench.add(5, 30)
    assert [bench.step().num_draft_tokens for _ in range(30)] == [0, *[3] * 26, 2, 1, 0]
    assert sequence.tokens[5:] == reference([1] * 5, 30)


@pytest.mark.parametrize(
    ("options", "chains"),
    [
        ({}, True),
        ({"logit_bias": ((1, 1.0),)}, True),
        ({"presence_penalty": 1.0}, False),
        ({"bad_words": b"word"}, False),
        ({"min_tokens": 9, "stop_token_ids": frozenset([1])}, False),
    ],
)
def test_a_step_is_chained_only_if_sampling_needs_no_output_from_the_host(options, chains):
    bench = speculating()
    bench.add(5, 30, sampling=Sampling(**options))
    bench.step()
    assert bench.scheduler.schedule().num_draft_tokens == 3
    assert bool(bench.scheduler.schedule()) == chains


def test_no_dp_rank_speculates_beside_another_ranks_prompt():
    prefilling, decoding = speculating(), speculating()
    decoding.add(5, 30)
    decoding.step()
    prefilling.add(20, 30)
    steps = schedule_in_lockstep([prefilling.scheduler, decoding.scheduler])
    assert [len(step.tokens) for step in steps] == [20, 1]
