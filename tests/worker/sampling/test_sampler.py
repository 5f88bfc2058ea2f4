import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from kvbaton.worker.forward.input_batch import Rows
from kvbaton.worker.protocol.scheduler_output import NewRequestData, Row, Sampling
from kvbaton.worker.sampling.sampler import Sampler, SamplingMetadata

LOGITS = torch.randn(40, generator=torch.Generator().manual_seed(0)) * 1.5
SAMPLES = 4000


def sample(new_requests, rows, logits):
    sampler = Sampler(len(new_requests), len(logits), torch.device("cpu"))
    for new_request in new_requests:
        sampler.add_request(new_request)
    host = sampler.metadata_of(Rows(rows))
    words = torch.from_numpy(host.view("int32").reshape(len(rows), -1))
    return sampler.sample(logits.expand(len(rows), -1), SamplingMetadata(host, words)).tokens


def assert_drawn_from(tokens, logits):
    counts, expected = torch.bincount(tokens, minlength=len(logits)), logits.softmax(0) * len(tokens)
    assert not counts[expected == 0].any()
    assert ((counts - expected).abs() <= 4 * expected.sqrt() + 1).all()


@pytest.mark.parametrize(
    ("sampling", "warpers"),
    [
        (Sampling(1.0), []),
        (Sampling(2.0, top_k=5), [TopKLogitsWarper(5)]),
        (Sampling(0.7, top_p=0.8), [TopPLogitsWarper(0.8)]),
        (Sampling(1.5, top_k=10, top_p=0.7), [TopKLogitsWarper(10), TopPLogitsWarper(0.7)]),
        (Sampling(1.3, top_k=10**12, min_p=0.2), [MinPLogitsWarper(0.2)]),
    ],
)
def test_positions_of_one_seed_follow_the_distribution_of_transformers(sampling, warpers):
    expected = LOGITS[None] / sampling.temperature
    for warper in warpers:
        expected = warper(None, expected)
    rows = [Row(0, position, 1, True) for position in range(SAMPLES)]
    assert_drawn_from(sample([NewRequestData(0, sampling, [0], 1)], rows, LOGITS), expected[0])


def test_consecutive_seeds_are_independent():
    new_requests = [NewRequestData(slot, Sampling(1.0, seed=slot), [0], 1) for slot in range(SAMPLES)]
    assert_drawn_from(
        sample(new_requests, [Row(slot, 0, 1, True) for slot in range(SAMPLES)], LOGITS), LOGITS
    )


@pytest.mark.parametrize("temperature", [1e-6, 1e-40, 5e-324])
def test_a_tiny_temperature_is_greedy(temperature):
    new_request = NewRequestData(0, Sampling(temperature, top_p=0.9, min_p=0.1), [0], 1)
    assert sample([new_request], [Row(0, 0, 1, True)], LOGITS * 100).item() == LOGITS.argmax()


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(frequency_penalty=0.4), 0),  # the prompt does not count
        (Sampling(presence_penalty=-0.6), 1),
        (Sampling(frequency_penalty=-0.6), 2),  # said three times
        (Sampling(repetition_penalty=3.0), 3),
    ],
)
def test_penalties_tell_prompt_from_output(sampling, expected):
    new_request = NewRequestData(0, sampling, [0, 0, 0, 1, 2, 2, 2], 3)
    assert sample([new_request], [Row(0, 6, 1, True)], torch.tensor([3.0, 2.5, 2.0, 1.5])).item() == expected
