"""A small file of secrets or settings that may change while the service runs."""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from kvbaton.errors import StartupError

log = logging.getLogger(__name__)
T = TypeVar("T")
RECHECK_SECONDS = 1.0


class WatchedFile(Generic[T]):
    """Reads the file again when its value is asked for, so it follows the links by which a kubelet swaps a Secret.

    `parse` raises ValueError for a bad file. That stops a start; later, the last good value stays in force.
    """

    def __init__(self, path: str, flag: str, parse: Callable[[bytes], T]) -> None:
        self._error: str | None = None
        self._path, self._name, self._parse = Path(path), f"{flag} {path}", parse
        self._checked = time.monotonic()
        try:
            self._data = self._path.read_bytes()
            self._value = parse(self._data)
        except (OSError, ValueError) as error:
            raise StartupError(self._describe(error)) from None

    @property
    def value(self) -> T:
        self._reload()
        return self._value

    @property
    def error(self) -> str | None:
        """Why the file as it is now was not taken."""
        self._reload()
        return self._error

    def _reload(self) -> None:
        if time.monotonic() - self._checked < RECHECK_SECONDS:
            return
        self._checked = time.monotonic()
        try:
            if (data := self._path.read_bytes()) != self._data:
                self._value, self._data = self._parse(data), data
                log.info("%s has changed, and was read again", self._name)
            self._error = None
        except (OSError, ValueError) as error:
            if (reason := self._describe(error)) != self._error:
                log.error("%s; what it held before stays in force", reason)
            self._error = reason

    def _describe(self, error: OSError | ValueError) -> str:
        return f"{self._name}: {error.strerror if isinstance(error, OSError) else error}"
