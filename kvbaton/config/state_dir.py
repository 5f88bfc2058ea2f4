"""Where kvbaton keeps a user's records when `--records` names no place."""

import os
import socket
from pathlib import Path

import psutil

from kvbaton.errors import StartupError

_NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb", "lustre", "gpfs", "ceph", "beegfs", "wekafs", "afs", "fuse.")


def state_folder() -> Path:
    state = Path(os.environ.get("XDG_STATE_HOME", ""))
    folder = (state if state.is_absolute() else Path(os.path.expanduser("~/.local/state"))) / "kvbaton"
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise StartupError(f"cannot make {folder}: {error.strerror}; name a file with --records") from None
    return folder


def sessions_file() -> Path:
    """That of every `kvbaton serve` on this machine. Machines that share a home folder cannot share SQLite."""
    folder = state_folder().resolve()
    mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    kind = next((mounts[place] for place in (folder, *folder.parents) if place in mounts), "")
    machine = f"-{socket.gethostname()}" if kind.startswith(_NETWORK_FILE_SYSTEMS) else ""
    return folder / f"sessions{machine}.sqlite"
