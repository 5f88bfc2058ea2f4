import re
import sqlite3

import pytest

from testing.oracle import greedy
from testing.served import Served, metrics, wait_until
from tests.e2e.probes import ON_CPU, kvbaton

HISTORY = [100 + at % 97 for at in range(200)]


@pytest.mark.slow
def test_sessions_and_the_disk_cache_outlive_serve_and_a_pause_does_not(tiny, tmp_path, collector):
    def serve():
        flags = "--unified", 1, "--disk-cache", tmp_path / "kv", "--otlp-endpoint", collector.endpoint
        return Served(tiny, *ON_CPU, *flags, environment={"XDG_STATE_HOME": str(tmp_path)})

    def disk(mesh):
        return next(each for each in mesh.workers()["unified-0"].tiers if each.name == "disk")

    with serve() as first:
        options = {"session_id": first.client.open_session(), "max_tokens": 3, "ignore_eos": True}
        first.client.generate([100, 101], **options)
        first.client.flush_cache()
        first.client.generate(HISTORY, max_tokens=1)
        first.client.pause_generation()
        first.process.terminate()
        assert first.process.wait(60) == 0 and "unified-0: draining" in first.log
    with serve() as second:
        assert second.client.generate([102], timeout=30, **options).prompt_tokens == 2 + 3 + 1
        answer = second.client.generate(HISTORY, max_tokens=8, temperature=0, ignore_eos=True)
        assert (answer.cached_tokens, list(answer.token_ids)) == (192, greedy(tiny, HISTORY, 8))

        assert re.search(r"\ndisk +\d+ +12 +192 ", kvbaton("status", "--address", second.address).stdout)
        values = metrics(second.workers()["unified-0"].metrics_address)
        assert values["kvbaton_cache_hit_tokens_total"] == 192 and values["kvbaton_cache_seconds_count"] == 2
        wait_until(lambda: sum(span.name == "kv_load" for _, span in collector.spans) == 2)
        noted = {(each.key, each.value.int_value) for _, span in collector.spans for each in span.attributes}
        assert {("kvbaton.cached_tokens.disk", 192), ("kvbaton.bytes", disk(second).bytes_read)} <= noted
    with sqlite3.connect(tmp_path / "kvbaton/sessions.sqlite") as records:
        assert "flush/" in "".join(records.iterdump())
    assert (tmp_path / "kvbaton/sessions.sqlite").stat().st_mode & 0o777 == 0o600
