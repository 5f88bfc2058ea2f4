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
        self.error: str | None = None  # why the file as it is now was not taken
        self._path, self._name, self._parse = Path(path), f"{flag} {path}", parse
        self._checked = time.monotonic()
        try:
            self._data = self._path.read_bytes()
            self._value = parse(self._data)
        except (OSError, ValueError) as error:
            raise StartupError(self._describe(error)) from None

    @property
    def value(self) -> T:
        if time.monotonic() - self._checked >= RECHECK_SECONDS:
            self._checked = time.monotonic()
            self._reload()
        return self._value

    def _reload(self) -> None:
        try:
            if (data := self._path.read_bytes()) != self._data:
                self._value, self._data = self._parse(data), data
                log.info("%s has changed, and was read again", self._name)
            self.error = None
        except (OSError, ValueError) as error:
            if (reason := self._describe(error)) != self.error:
                log.error("%s; what it held before stays in force", reason)
            self.error = reason

    def _describe(self, error: OSError | ValueError) -> str:
        return f"{self._name}: {error.strerror if isinstance(error, OSError) else error}"
