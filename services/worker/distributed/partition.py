"""Which part of a model a rank holds. Plain arithmetic.

Each of a worker's `dp` DP ranks has its own requests and KV pages. Its layers are divided among `pp` pipeline stages,
and each layer's heads among `tp` TP ranks. Experts are divided among all TP and DP ranks of a stage.
"""

from collections.abc import Iterable
from typing import NamedTuple

from kvbaton.config.parallel import ParallelSizes
from kvbaton.errors import StartupError

_WIDTH_STEP = 16  # the fused kernels want widths in multiples of this


class Rule(NamedTuple):
    """A count that the TP size must divide."""

    number: int
    what: str
    shareable: bool = False  # several TP ranks may hold a copy of the same one

    def allows(self, ranks: int) -> bool:
        return self.number % ranks == 0 or (self.shareable and ranks % self.number == 0)


class Partition:
    """One rank's place in the worker, and the heads, experts and layers that fall to it."""

    def __init__(self, sizes: ParallelSizes | None = None, rank: int = 0) -> None:
        self.sizes, self.rank = sizes or ParallelSizes(), rank
        self.dp_rank, shard = divmod(rank, self.sizes.shards)
        self.pp_rank, self.tp_rank = divmod(shard, self.sizes.tp)
        self.first_stage, self.last_stage = self.pp_rank == 0, self.pp_rank == self.sizes.pp - 1
        # What the model has asked to divide, so that `check` can judge other sizes.
        self._rules: set[Rule] = set()
        self._experts: set[Rule] = set()
        self._depth = 1

    def heads(self, count: int, what: str, *, shareable: bool = False) -> range:
        self._rules.add(Rule(count, what, shareable))
        first = self.tp_rank * count // self.sizes.tp
        return range(first, first + max(1, count // self.sizes.tp))

    def width(self, count: int) -> range:
        """This rank's part of an MLP's intermediate size. The parts need not be equal."""
        step = _WIDTH_STEP if count % _WIDTH_STEP == 0 and count >= _WIDTH_STEP * self.sizes.tp else 1
        return scaled(_part(count // step, self.tp_rank, self.sizes.tp), step)

    def experts(self, count: int) -> range:
        self._experts.add(Rule(count, "experts"))
        return _part(count, self.dp_rank * self.sizes.tp + self.tp_rank, self.sizes.tp * self.sizes.dp)

    def layers(self, count: int) -> range:
        self._depth = count
        return _part(count, self.pp_rank, self.sizes.pp)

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
    """From a range of items to the range of their elements, if each has `factor`."""
    return range(offset + part.start * factor, offset + part.stop * factor)


def _part(count: int, index: int, parts: int) -> range:
    return range(index * count // parts, (index + 1) * count // parts)


def _allowed(rules: Iterable[Rule], factor: int) -> str:
    most = min(rule.number for rule in rules if not rule.shareable)
    return ", ".join(str(n) for n in range(1, most + 1) if all(rule.allows(n * factor) for rule in rules))
