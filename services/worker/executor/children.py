"""Both sides of starting a process that is part of a worker: it gets sockets and settings, and ends with its parent."""

import ctypes
import pickle
import signal
import subprocess
import sys
from contextlib import suppress
from typing import Any

_PR_SET_PDEATHSIG = 1


def start_child(module: str, descriptors: list[int], given: object) -> subprocess.Popen[bytes]:
    """It is killed when the calling thread ends. `given` goes by a pipe, since `ps` would show a token."""
    command = [sys.executable, "-P", "-m", module, *map(str, descriptors)]
    child = subprocess.Popen(command, pass_fds=descriptors, stdin=subprocess.PIPE)
    assert child.stdin
    with suppress(BrokenPipeError), child.stdin as pipe:  # its sockets tell of its end too
        pickle.dump(given, pipe)
    return child


def enter_child() -> tuple[list[int], Any]:
    """Returns what `start_child` was given."""
    end_with_parent()
    for number in (signal.SIGINT, signal.SIGTERM):  # a signal to the whole group is the parent's to handle
        signal.signal(number, signal.SIG_IGN)
    return list(map(int, sys.argv[1:])), pickle.load(sys.stdin.buffer)


def end_with_parent() -> None:
    """Even a rank that is frozen, or stuck in a driver, must give its GPU back."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
