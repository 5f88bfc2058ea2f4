import socket
from types import SimpleNamespace

import psutil
import pytest

from kvbaton.config.state_dir import sessions_file
from kvbaton.errors import StartupError


@pytest.mark.parametrize(
    ("kind", "name"), [("ext4", "sessions"), ("nfs4", f"sessions-{socket.gethostname()}")]
)
def test_machines_that_share_a_home_folder_keep_their_sessions_apart(tmp_path, monkeypatch, kind, name):
    mounts = [
        SimpleNamespace(mountpoint=str(tmp_path), fstype=kind),
        SimpleNamespace(mountpoint="/", fstype="nfs"),
    ]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    assert sessions_file() == tmp_path / f"kvbaton/{name}.sqlite"


def test_a_state_folder_that_cannot_be_made_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "file"))
    with pytest.raises(StartupError, match=r"file/kvbaton: Not a directory.*--records"):
        sessions_file()
