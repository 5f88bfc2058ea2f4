import pickle
from pathlib import Path

import grpc
import pytest

from kvbaton.errors import RequestError
from kvbaton.v1.admin_pb2 import TensorPart
from kvbaton.worker.executor.messages import Call, Handle, Reply, decode
from kvbaton.worker.protocol.scheduler_output import NewRequestData, Sampling, SchedulerOutput


def test_what_ranks_exchange_comes_back():
    new = NewRequestData(0, Sampling(stop_token_ids=frozenset([2]), grammar=Handle("1")), [1], 1)
    step = SchedulerOutput(new_requests=[new], layers=range(2))
    call = Call(1, "execute", (step, Path("/a"), TensorPart(data=b"w"), bytearray(2), {"kv"}), {})
    assert decode(pickle.dumps(call), Call) == call
    error = decode(
        pickle.dumps(Reply(1, error=RequestError(grpc.StatusCode.ABORTED, "no", field="f"))), Reply
    ).error
    assert (error.code, error.field) == (grpc.StatusCode.ABORTED, "f")


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("os", "getpid"),
        ("builtins", "getattr"),
        ("builtins", "type"),
        ("pathlib", "Path.cwd"),
        ("kvbaton.__main__", "main"),
        ("kvbaton.worker.executor.children", "start_child"),
        ("kvbaton.worker.executor.processes", "RankProcesses"),
        ("kvbaton.worker.executor.messages", "Call.__new__.__globals__"),
    ],
)
def test_a_message_can_name_no_code(module, name):
    with pytest.raises(pickle.UnpicklingError, match="not plain data"):
        decode(f"\x80\x04c{module}\n{name}\n.".encode("latin-1"), Call)
