"""Corrects the step costs of start-up by the steps that follow. Plain policy.

Other processes may have slowed that measurement, or may slow the worker now. The scheduler would refuse or admit the
wrong requests either way.
"""

import math

from kvbaton.cluster.step_costs import StepCosts

from ..protocol.scheduler_output import SchedulerOutput

# Pacing and the scheduler's margins absorb a smaller error, and new costs are news for the whole mesh.
_TOLERATED = math.log(1.3)
_MEMORY_SECONDS = 3.0
_MOST_WEIGHT, _MOST_ERROR = 0.1, math.log(3)  # of one step, so that a stall changes nothing


class Drift:
    """Scales all costs by one factor."""

    def __init__(self, costs: StepCosts) -> None:
        self.costs = costs
        self._error = 0.0  # the mean logarithm of a step's time over its cost

    def observe(self, step: SchedulerOutput, seconds: float) -> bool:
        """Returns whether `costs` have changed. Steps with work that they leave out say nothing."""
        copies = step.swap_in or step.swap_out or step.restores
        uncosted = copies or step.tower or step.layers or step.aside or step.num_draft_tokens
        if uncosted or not (step.rows and seconds):
            return False
        pairs = sum(size * (start + size / 2) for _, start, size, _ in step.rows if size > 1)
        context = sum(start for _, start, size, _ in step.rows if size == 1)
        expected = self.costs.step_seconds(len(step.tokens), pairs, context)
        surprise = min(max(-_MOST_ERROR, math.log(seconds / expected) - self._error), _MOST_ERROR)
        self._error += surprise * min(max(seconds, expected) / _MEMORY_SECONDS, _MOST_WEIGHT)
        if abs(self._error) < _TOLERATED:
            return False
        self.costs, self._error = self.costs.times(math.exp(self._error)), 0.0
        return True
