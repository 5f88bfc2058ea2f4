import time

import grpc
import pytest

from kvbaton.config.watched_file import RECHECK_SECONDS
from kvbaton.v1.worker_pb2 import DescribeRequest
from kvbaton.v1.worker_pb2_grpc import WorkerStub
from testing.oracle import greedy
from testing.served import Served
from tests.e2e.probes import ON_CPU
from tests.e2e.test_lifecycle import PROMPT, generate


@pytest.mark.slow
def test_every_process_of_serve_follows_the_token_file(tiny, tmp_path):
    def accepted(token):
        with grpc.insecure_channel(address) as channel:
            metadata = [("kvbaton-mesh-token", token)]
            call = WorkerStub(channel).Describe.future(DescribeRequest(), metadata=metadata)
            return call.code() is grpc.StatusCode.OK

    (tokens := tmp_path / "tokens").write_text("old\n")
    expected = greedy(tiny, PROMPT, 10)
    with Served(tiny, *ON_CPU, "--mesh-token-file", tokens) as mesh:
        address, pids = mesh.workers()["decode-0"].address, mesh.pids()
        assert (accepted("old"), accepted("new")) == (True, False)
        for lines in ("old\nnew\n", "new\nold\n", "new\n"):
            tokens.write_text(lines)
            time.sleep(RECHECK_SECONDS)
            assert generate(mesh) == expected
            assert len(mesh.ready()) == 2
        assert (accepted("old"), accepted("new")) == (False, True)
        assert mesh.pids() == pids
