"""A node starts its first rank, which forks the others once the slow imports are done."""

import logging
import os
from multiprocessing.connection import Connection
from typing import NoReturn

from ..startup.preload import import_tensor_code
from .children import end_with_parent, enter_child
from .rank_server import RankServer
from .rank_worker import RankWorker


def main() -> NoReturn:
    (store_fd, *sockets), (settings, checkpoint) = enter_child()
    import_tensor_code()
    local = next((local for local in range(1, len(sockets)) if not os.fork()), 0)
    end_with_parent()
    for other in sockets[:local] + sockets[local + 1 :]:
        os.close(other)
    os.set_inheritable(sockets[local], False)
    try:
        RankServer(RankWorker(settings, checkpoint, local, store_fd), Connection(sockets[local])).serve()
    except Exception:
        logging.getLogger(__package__).critical("crashed", exc_info=True)
    os._exit(1)


if __name__ == "__main__":
    main()
