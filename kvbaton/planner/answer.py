"""What a plan has found, and from what."""

from dataclasses import dataclass

from kvbaton.config.settings import WorkerSettings
from kvbaton.loadgen.goodput import Targets
from kvbaton.loadgen.plan import Plan

from .layouts import Goal, Option
from .profile import Profile


@dataclass(frozen=True)
class Answer:
    settings: WorkerSettings
    card: Profile
    sample: Plan  # of the load
    targets: Targets
    goal: Goal
    link_speed: float
    link_origin: str  # whether it is measured, given or assumed
    options: list[Option]
    best: Option | None
