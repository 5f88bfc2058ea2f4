"""The leader starts the first rank, which forks the others once the slow imports are done."""

import ctypes
import logging
import os
import signal
import sys
from multiprocessing.connection import Connection
from typing import NoReturn

from ..startup.preload import import_tensor_code
from .rank_server import RankServer
from .rank_worker import RankWorker

_PR_SET_PDEATHSIG = 1


def main(store_fd: int, sockets: list[int]) -> NoReturn:
    _end_with_parent()
    for number in (signal.SIGINT, signal.SIGTERM):  # a signal to the whole group is the leader's to handle
        signal.signal(number, signal.SIG_IGN)
    import_tensor_code()
    rank = next((rank for rank in range(1, len(sockets)) if not os.fork()), 0)
    _end_with_parent()
    for other in sockets[:rank] + sockets[rank + 1 :]:
        os.close(other)
    os.set_inheritable(sockets[rank], False)
    try:
        RankServer(RankWorker(rank, store_fd), Connection(sockets[rank])).serve()
    except Exception:
        logging.getLogger(__package__).critical("crashed", exc_info=True)
    os._exit(1)


def _end_with_parent() -> None:
    """Even a rank that is frozen, or stuck in a driver, must give its GPU back."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


if __name__ == "__main__":
    main(int(sys.argv[1]), list(map(int, sys.argv[2:])))
