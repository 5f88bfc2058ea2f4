"""The logit processors that the operator has installed."""

from collections.abc import Callable
from importlib.metadata import entry_points

from kvbaton.errors import StartupError

from ..protocol.scheduler_output import Processor

GROUP = "kvbaton.logit_processors"  # of entry points
_factories: dict[str, Callable[..., Processor]] = {}


def installed() -> dict[str, Callable[..., Processor]]:
    """As `load` found them."""
    return _factories


def load() -> None:
    for entry in entry_points(group=GROUP):
        try:
            _factories[entry.name] = entry.load()
        except Exception as error:  # the operator's code
            raise StartupError(f"cannot load the logit processor {entry.name!r}: {error!r}") from None
