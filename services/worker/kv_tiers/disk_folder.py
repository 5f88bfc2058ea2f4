"""A worker's private part of the disk cache's folder, which other workers and other users may share."""

import fcntl
import os
import stat
from contextlib import suppress
from itertools import count
from pathlib import Path

from kvbaton.errors import StartupError


class PrivateFolder:
    """The first subfolder `{name}-{n}` that is this user's and that no process holds. It is held until `close`."""

    def __init__(self, parent: Path, name: str) -> None:
        try:
            parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            for number in count():
                self.path = parent / f"{name}-{number}"
                if (held := _hold(self.path)) is not None:
                    self._descriptor = held
                    return
        except FileExistsError:
            raise StartupError(f"--disk-cache {parent} is not a folder") from None
        except OSError as error:
            raise StartupError(f"--disk-cache {parent} cannot be used: {error.strerror}") from error

    def open(self, name: str) -> int:
        """A file that only this user can read. A link, or another user's file, is replaced."""
        with suppress(FileNotFoundError):
            found = os.lstat(name, dir_fd=self._descriptor)
            if not stat.S_ISREG(found.st_mode) or found.st_uid != os.geteuid() or found.st_nlink > 1:
                os.unlink(name, dir_fd=self._descriptor)
        file = os.open(name, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600, dir_fd=self._descriptor)
        os.fchmod(file, 0o600)
        return file

    def close(self) -> None:
        os.close(self._descriptor)


def _hold(path: Path) -> int | None:
    with suppress(FileExistsError):
        path.mkdir(mode=0o700)
        if path.lstat().st_uid != os.geteuid():
            raise PermissionError(0, "its file system gives new folders to another user")
    found = path.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
        return None
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        if os.path.samestat(found, os.fstat(folder)):
            with suppress(BlockingIOError):
                fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.fchmod(folder, 0o700)  # Kubernetes adds the group's bits when it mounts a volume
                return os.dup(folder)
        return None
    finally:
        os.close(folder)
