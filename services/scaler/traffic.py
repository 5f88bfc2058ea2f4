"""What API servers were asked to do, from their counters."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple


class Traffic(NamedTuple):
    """Counts over some stretch of time."""

    offered: float = 0  # requests, whether they were served or not
    offered_tokens: float = 0
    offered_pairs: float = 0
    shed: float = 0
    prompt_tokens: float = 0  # of those that were served
    cached_tokens: float = 0
    output_tokens: float = 0
    answers: float = 0  # that ended
    answer_tokens: float = 0

    @staticmethod
    def of(samples: Mapping[str, float]) -> "Traffic":
        """Since an API server started."""
        return Traffic(*(samples.get(name, 0) for name in COUNTERS))

    @staticmethod
    def total(parts: Iterable["Traffic"]) -> "Traffic":
        return Traffic(*map(sum, zip(*parts, strict=True)))

    def since(self, earlier: "Traffic") -> "Traffic":
        """If a counter went down, the API server has restarted."""
        change = Traffic(*(now - then for now, then in zip(self, earlier, strict=True)))
        return self if min(change) < 0 else change


COUNTERS = (  # in the order of the fields
    "kvbaton_offered_requests_total",
    "kvbaton_offered_prompt_tokens_total",
    "kvbaton_offered_prompt_pairs_total",
    "kvbaton_shed_requests_total",
    "kvbaton_prompt_tokens_total",
    "kvbaton_cached_prompt_tokens_total",
    "kvbaton_completion_tokens_total",
    "kvbaton_answer_tokens_count",
    "kvbaton_answer_tokens_sum",
)
