"""What a model's layers store, as far as policy needs to know: in pages, all of one size and from one pool.

A *block* is the tokens of one page. Layers that look at everything take a page for each block, which
sequences share by the prefix tree. The other layers' pages are a sequence's *tail*, which is bounded
and its own: a fixed state, and for each block of a sliding window one page in every window lane.
"""

from dataclasses import dataclass

from .allocator import pages_for

FULL_GROUP = 0  # of the page table; the window lanes follow, and then the state's
# Until a step has run, its tokens need pages beside the window. This bounds them, over all steps in flight.
WINDOW_LEAD = 4096


@dataclass(frozen=True, slots=True)
class KVCacheSpec:
    page_size: int
    full: bool = True  # whether any layer looks at everything
    window: int = 0  # position t sees from t - window + 1 on
    window_groups: int = 0
    state_pages: int = 0

    @property
    def has_tail(self) -> bool:
        return bool(self.window_groups or self.state_pages)

    @property
    def state_group(self) -> int:
        return 1 + self.window_groups

    def full_pages(self, tokens: int) -> int:
        return pages_for(tokens, self.page_size) if self.full else 0

    def first_block(self, position: int) -> int:
        """The first block in the window of this position."""
        return max(0, position - self.window + 1) // self.page_size if self.window_groups else 0

    def tail_pages(self, computed: int, planned: int) -> int:
        """To go on from `computed` tokens until `planned` are."""
        blocks = pages_for(planned, self.page_size) - self.first_block(computed)
        return self.state_pages + self.window_groups * blocks

    def least_tail(self, tokens: int) -> int:
        """The most that a tail needs on its way to this many tokens, if it takes them one at a time."""
        blocks = min(pages_for(tokens, self.page_size), pages_for(self.window - 1, self.page_size) + 1)
        return self.state_pages + self.window_groups * blocks

    def pages(self, tokens: int) -> int:
        """With this many, a sequence can always reach that length."""
        return self.full_pages(tokens) + self.least_tail(tokens)

    def headroom(self, pages: int) -> int:
        """What a pool of this size keeps free, so that a prompt is not computed a few tokens at a time."""
        return min(self.window_groups * pages_for(WINDOW_LEAD, self.page_size), pages // 8)

    def longest(self, pages: int, most: int) -> int:
        """The most tokens, up to `most`, that a pool of this size can hold of one sequence."""
        pages -= self.headroom(pages)
        blocks = range(pages_for(most, self.page_size), 0, -1)
        return min(
            most, self.page_size * next((n for n in blocks if self.pages(n * self.page_size) <= pages), 0)
        )
