"""What a model's layers store, as far as policy needs to know: pages, all of one size and from one pool.

A *block* is the tokens of one page. Full attention takes a page for each block, and sequences share those through
the radix cache. The other layers take *hybrid pages*, which are bounded in number and private to a sequence: a
fixed number for Mamba state, and for each block of a sliding window, one in every window group.
"""

from dataclasses import dataclass

from .allocator import pages_for

FULL_GROUP = 0  # the first KV cache group of the page table; the window groups follow, and then the state's
# Until a step has run, its tokens need pages beside the window's. This bounds those tokens, over all steps in flight.
WINDOW_LOOKAHEAD = 4096
# A chat's prompt may end with the opening of a thought, which templates leave out of the next turn's history.
# So its last snapshot leaves out this many tokens.
SNAPSHOT_MARGIN = 4


@dataclass(frozen=True, slots=True)
class KVCacheSpec:
    """How many pages of each kind a sequence of a given length takes."""

    page_size: int
    full: bool = True  # whether any layer has full attention
    window: int = 0  # position t attends from t - window + 1 on
    window_groups: int = 0
    state_pages: int = 0

    @property
    def is_hybrid(self) -> bool:
        return bool(self.window_groups or self.state_pages)

    @property
    def state_group(self) -> int:
        return 1 + self.window_groups

    def full_pages(self, tokens: int) -> int:
        return pages_for(tokens, self.page_size) if self.full else 0

    def first_block(self, position: int) -> int:
        """The first block in the window of this position."""
        return max(0, position - self.window + 1) // self.page_size if self.window_groups else 0

    def hybrid_pages_at(self, tokens: int) -> int:
        """The hybrid pages that hold something once this many tokens are computed."""
        blocks = pages_for(tokens, self.page_size) - self.first_block(tokens)
        return self.state_pages + self.window_groups * blocks

    def hybrid_pages_to_reach(self, tokens: int) -> int:
        """The most hybrid pages that a sequence needs on its way to this length, one token at a time."""
        blocks = min(pages_for(tokens, self.page_size), pages_for(self.window - 1, self.page_size) + 1)
        return self.state_pages + self.window_groups * blocks

    def pages(self, tokens: int) -> int:
        """With this many pages of all kinds, a sequence can always reach that length."""
        return self.full_pages(tokens) + self.hybrid_pages_to_reach(tokens)

    def headroom(self, pages: int) -> int:
        """What a pool of this size keeps free, so that a prompt is not computed a few tokens at a time."""
        return min(self.window_groups * pages_for(WINDOW_LOOKAHEAD, self.page_size), pages // 8)

    def longest(self, pages: int, most: int) -> int:
        """The most tokens, up to `most`, that a pool of this size can hold of one sequence."""
        pages -= self.headroom(pages)
        blocks = range(pages_for(most, self.page_size), 0, -1)
        return min(
            most, self.page_size * next((n for n in blocks if self.pages(n * self.page_size) <= pages), 0)
        )
