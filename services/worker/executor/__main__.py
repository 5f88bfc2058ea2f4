"""The leader starts the first rank, which forks the others once the slow imports are done."""

import ctypes
import logging
import os
import signal
import sys
from multiprocessing.connection import Connection
from typing import NoReturn

from ..startup.imports import quick_imports

_PR_SET_PDEATHSIG = 1


def main(meeting: int, lines: list[int]) -> NoReturn:
    _end_with_parent()
    for number in (signal.SIGINT, signal.SIGTERM):  # a signal to the whole group is the leader's to handle
        signal.signal(number, signal.SIG_IGN)
    with quick_imports():
        from .rank import Rank
    rank = next((rank for rank in range(1, len(lines)) if not os.fork()), 0)
    _end_with_parent()
    for other in lines[:rank] + lines[rank + 1 :]:
        os.close(other)
    os.set_inheritable(lines[rank], False)
    try:
        Rank(rank, Connection(lines[rank]), meeting).serve()
    except Exception:
        logging.getLogger(__package__).critical("crashed", exc_info=True)
    os._exit(1)


def _end_with_parent() -> None:
    """Even a rank that is frozen, or stuck in a driver, must give its GPU back."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


if __name__ == "__main__":
    main(int(sys.argv[1]), list(map(int, sys.argv[2:])))
