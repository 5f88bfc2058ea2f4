"""The pages of sliding-window and Mamba layers, which slide, and which prefix hits restore from snapshots."""

from ..protocol.scheduler_output import PageWrite, SchedulerOutput
from ..protocol.sequence import Sequence
from .allocator import pages_for
from .radix_cache import RadixCache
from .snapshots import Snapshot
from .spec import SNAPSHOT_MARGIN, WINDOW_LOOKAHEAD


class HybridManager:
    """Writes `Sequence.hybrid` for the KV cache manager. A model of full attention only has no such pages."""

    def __init__(self, cache: RadixCache, snapshot_spacing: int) -> None:
        self._cache, self._spec, self._snapshot_spacing = cache, cache.kv_spec, snapshot_spacing

    def find_snapshot(self, sequence: Sequence, num_blocks: int) -> tuple[int, Snapshot | None]:
        """The latest snapshot within a sequence's first `num_blocks`, and how many blocks it follows."""
        keys = sequence.keys.pages
        for blocks in range(num_blocks, 0, -1):
            if snapshot := self._cache.snapshots.get(keys[blocks - 1]):
                return blocks, snapshot
        return 0, None

    def start_window(self, sequence: Sequence, position: int) -> None:
        """Its pages will hold the window of this position."""
        sequence.hybrid.first_block = self._spec.first_block(position)

    def grow(self, sequence: Sequence, count: int) -> None:
        sequence.hybrid.pages += self._cache.allocate(count)

    def disown(self, sequence: Sequence, pages: set[int]) -> None:
        sequence.hybrid.pages = [page for page in sequence.hybrid.pages if page not in pages]

    def free(self, sequence: Sequence) -> None:
        self._cache.allocator.give_back(sequence.hybrid.pages)
        sequence.hybrid.pages, sequence.hybrid.snapshots_at = [], []

    def num_missing_pages(self, sequence: Sequence, num_tokens: int) -> int:
        spec, own = self._spec, sequence.hybrid
        blocks = pages_for(num_tokens, spec.page_size) - own.first_block
        return max(0, spec.state_pages + spec.window_groups * blocks - len(own.pages))

    def num_passing_pages(self, sequence: Sequence, start: int) -> int:
        """About how many pages computing from `start` takes beside its own: ahead of the window, and as snapshots."""
        spec, length = self._spec, len(sequence.tokens)
        if not spec.is_hybrid or sequence.transfer.receiving:
            return 0
        blocks = pages_for(length - start, spec.page_size)
        ahead = spec.window_groups * min(blocks, pages_for(WINDOW_LOOKAHEAD, spec.page_size))
        return ahead + 2 * spec.hybrid_pages_to_reach(length) + blocks * (spec.full + spec.window_groups) // 4

    def limit_chunk(self, sequence: Sequence, size: int) -> int:
        """A chunk ends at the next snapshot, and does not run too far ahead of the window."""
        start, snapshots_at = sequence.num_scheduled_tokens, sequence.hybrid.snapshots_at
        if self._spec.window_groups:
            size = min(size, max(0, WINDOW_LOOKAHEAD - (start - sequence.num_computed_tokens)))
        return min(size, snapshots_at[-1] - start) if snapshots_at else size

    def choose_snapshots(self, sequence: Sequence, start: int) -> None:
        """After `start`: near the prompt's end, where it diverges from an earlier prompt, and at intervals.

        The intervals grow until their snapshots take at most a quarter of what full attention would.
        """
        spec = self._spec
        keys = sequence.keys.pages[: (len(sequence.tokens) - 1) // spec.page_size]
        size, pages_per_block = spec.page_size, spec.full + spec.window_groups or 1
        cheap = 4 * spec.hybrid_pages_to_reach(len(sequence.tokens)) // pages_per_block
        stride = max(1, self._snapshot_spacing // size, cheap)
        stable = max(0, len(sequence.tokens) - SNAPSHOT_MARGIN - self._cache.keys.lookahead)
        blocks = {
            min(len(keys), stable // size),
            self._cache.snapshots.record_prompt(keys),
            *range(stride, len(keys), stride),
        }
        positions = (each * size for each in blocks if each * size > start)
        sequence.hybrid.snapshots_at = sorted(positions, reverse=True)

    def take_snapshot(self, sequence: Sequence, step: SchedulerOutput) -> Snapshot | None:
        """Have `step`, which ends at the next of `snapshots_at`, copy the pages, if there is space for them."""
        cache, spec, own = self._cache, self._spec, sequence.hybrid
        position = own.snapshots_at.pop()
        after, count = sequence.keys.pages[position // spec.page_size - 1], spec.hybrid_pages_at(position)
        if cache.snapshots.get(after) or count > min(cache.available, cache.snapshots.budget):
            return None
        skipped = (spec.first_block(position) - own.first_block) * spec.window_groups
        sources = own.pages[: spec.state_pages] + own.pages[spec.state_pages + skipped :]
        snapshot = cache.snapshots.add(after, cache.allocate(count))
        step.snapshots += zip(sources, snapshot.pages, strict=False)
        return snapshot

    def slide(self, sequence: Sequence) -> None:
        """Reuse the pages that have left the window for the blocks ahead, and free those that are not needed.

        So a sequence can always compute the tokens that it has. One that is being sent relies on that, since
        preemption cannot help it.
        """
        spec, own = self._spec, sequence.hybrid
        if (blocks := spec.first_block(sequence.num_computed_tokens) - own.first_block) > 0:
            behind = slice(spec.state_pages, spec.state_pages + blocks * spec.window_groups)
            loose = own.pages[behind]
            del own.pages[behind]
            kept = max(0, spec.hybrid_pages_to_reach(sequence.num_tokens) - len(own.pages))
            own.pages += loose[:kept]
            self._cache.allocator.give_back(loose[kept:])
            own.first_block += blocks
            own.num_mapped -= len(loose)

    def map_pages(self, sequence: Sequence, num_tokens: int, new_slot: bool) -> list[PageWrite]:
        """The entries that the runner's page table lacks, to compute up to this many tokens."""
        spec, own, slot = self._spec, sequence.hybrid, sequence.kv.slot
        state, groups, mapped = spec.state_pages, spec.window_groups, 0 if new_slot else own.num_mapped
        own.num_mapped = state + groups * (pages_for(num_tokens, spec.page_size) - own.first_block)
        writes = [PageWrite(slot, 0, own.pages[:state], spec.state_group)] if mapped < state else []
        if fresh := own.pages[max(mapped, state) : own.num_mapped]:
            block = own.first_block + max(0, mapped - state) // groups
            writes += [PageWrite(slot, block, fresh[group::groups], 1 + group) for group in range(groups)]
        return writes
