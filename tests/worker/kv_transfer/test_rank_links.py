import asyncio
import gc
from types import SimpleNamespace

from kvbaton.worker.kv_transfer.rank_links import RankLinks
from kvbaton.worker.kv_transfer.transport import TransportError
from kvbaton.worker.kvcache.reshard import Copy


async def test_a_read_that_fails_after_it_was_given_up_logs_no_error(caplog):
    async def read(*_):
        raise TransportError("the peer is gone")

    links = RankLinks(None, None)
    links.links[0, 0] = SimpleNamespace(read=read)
    links.read(1, [Copy(0, 0, [5], [6], None)])
    while links.reads:
        await asyncio.sleep(0)
    gc.collect()
    assert not caplog.records


def test_the_slowest_link_names_the_path():
    links = RankLinks(None, None)
    for rank, path in enumerate(["cuda_ipc", "rdma", "emulated", "tcp"]):
        links.links[rank, rank] = SimpleNamespace(path=path)
        assert links.path == path
