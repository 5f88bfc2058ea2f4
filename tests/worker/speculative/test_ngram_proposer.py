from hypothesis import given
from hypothesis import strategies as st

from kvbaton.worker.speculative.ngram_proposer import propose_ngram
from tests.worker.batching.scheduling import new_sequence


# The bytes of these tokens also match across the tokens' edges.
@given(st.lists(st.sampled_from([0, 1, 256, 65536]), min_size=2, max_size=30), st.integers(1, 5))
def test_it_continues_the_latest_longest_match(tokens, count):
    sequence = new_sequence(tokens[:1], 99)
    propose_ngram(sequence, count)
    sequence.tokens = tokens
    ends = [
        end
        for n in (4, 3, 2)
        for end in range(len(tokens) - 1, n - 1, -1)
        if tokens[end - n : end] == tokens[-n:]
    ]
    assert propose_ngram(sequence, count) == ((tokens[ends[0] :] * count)[:count] if ends else [])
