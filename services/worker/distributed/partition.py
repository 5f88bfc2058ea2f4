"""Which part of a model a rank holds. Plain arithmetic.

A worker has `dp` *replicas*, each with its own requests and pages. A replica has `pp` *stages* of
layers, and a stage has `tp` *columns* of heads. A stage and a column make a *shard*.
"""

from collections.abc import Iterable
from typing import NamedTuple

from kvbaton.config.parallel import ParallelSizes
from kvbaton.errors import StartupError

_WIDTH_STEP = 16  # the fused kernels want widths in multiples of this


class Rule(NamedTuple):
    """Something that the columns divide between them."""

    number: int
    what: str
    shareable: bool = False  # several columns may hold the same one

    def allows(self, ranks: int) -> bool:
        return self.number % ranks == 0 or (self.shareable and ranks % self.number == 0)


class Partition:
    def __init__(self, sizes: ParallelSizes | None = None, rank: int = 0) -> None:
        self.sizes, self.rank = sizes or ParallelSizes(), rank
        self.replica, shard = divmod(rank, self.sizes.shards)
        self.stage, self.column = divmod(shard, self.sizes.tp)
        self.first_stage, self.last_stage = self.stage == 0, self.stage == self.sizes.pp - 1
        # What the model has asked to divide, so that `check` can judge other sizes.
        self._rules: set[Rule] = set()
        self._experts: set[Rule] = set()
        self._depth = 1

    def heads(self, count: int, what: str, *, shareable: bool = False) -> range:
        self._rules.add(Rule(count, what, shareable))
        first = self.column * count // self.sizes.tp
        return range(first, first + max(1, count // self.sizes.tp))

    def width(self, count: int) -> range:
        """Of a feed-forward block, whose parts need not be equal."""
        step = _WIDTH_STEP if count % _WIDTH_STEP == 0 and count >= _WIDTH_STEP * self.sizes.tp else 1
        return scaled(_part(count // step, self.column, self.sizes.tp), step)

    def experts(self, count: int) -> range:
        self._experts.add(Rule(count, "experts"))
        return _part(count, self.replica * self.sizes.tp + self.column, self.sizes.tp * self.sizes.dp)

    def layers(self, count: int) -> range:
        self._depth = count
        return _part(count, self.stage, self.sizes.pp)

    def check(self, sizes: ParallelSizes) -> None:
        """Call this once the whole model has been built here."""
        rules = sorted(self._rules) + sorted(self._experts)
        if broken := [rule for rule in rules if not rule.allows(sizes.tp)]:
            raise StartupError(
                f"a tp size of {sizes.tp} does not divide the model's {broken[0].number} {broken[0].what}; "
                f"sizes that do: {_allowed(rules, 1)}"
            )
        if sizes.pp > self._depth:
            raise StartupError(
                f"a pp size of {sizes.pp} is above the model's {self._depth} layers; "
                f"sizes that work: 1 to {self._depth}"
            )
        if sizes.dp > 1 and not self._experts:
            raise StartupError(
                f"a dp size of {sizes.dp} would divide experts, and the model has none; start more workers instead"
            )
        if broken := [rule for rule in self._experts if not rule.allows(sizes.tp * sizes.dp)]:
            raise StartupError(
                f"a dp size of {sizes.dp} with a tp size of {sizes.tp} does not divide the model's "
                f"{broken[0].number} experts; dp sizes that do: {_allowed(self._experts, sizes.tp)}"
            )


def scaled(part: range, factor: int, offset: int = 0) -> range:
    """The elements of some things that each have `factor`."""
    return range(offset + part.start * factor, offset + part.stop * factor)


def _part(count: int, index: int, parts: int) -> range:
    return range(index * count // parts, (index + 1) * count // parts)


def _allowed(rules: Iterable[Rule], factor: int) -> str:
    most = min(rule.number for rule in rules if not rule.shareable)
    return ", ".join(str(n) for n in range(1, most + 1) if all(rule.allows(n * factor) for rule in rules))
