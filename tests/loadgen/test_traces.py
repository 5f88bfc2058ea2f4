import gzip
import json
import lzma
import shutil
from dataclasses import replace

import pytest

from kvbaton.errors import StartupError
from kvbaton.loadgen import Workload, read_trace, run_load
from kvbaton.loadgen.plan import plan
from tests.mesh.real import RealRig


def mooncake(*requests):
    names = "timestamp", "input_length", "output_length", "hash_ids"
    return "".join(json.dumps(dict(zip(names, each, strict=True))) + "\n" for each in requests).encode()


def turn(t, length, ids):
    return {"t": t, "type": "n", "in": length, "out": 2, "hash_ids": ids, "think_time": 0.0}


def write_sessions(folder, *turns):
    """Two sessions that use the same ids."""
    folder.mkdir()
    (folder / "LICENSE.txt").write_text("Not a trace.")
    for name in "ab":
        session = {"id": name, "block_size": 64, "hash_id_scope": "local", "requests": turns}
        (folder / f"{name}.json").write_text(json.dumps(session, indent=1))
    return folder


async def test_a_real_server_finds_the_shared_prefixes_in_its_cache(tmp_path, tiny):
    lines = mooncake((0, 520, 1, [0, 1]), (0, 10**6, 1, [0]), (500, 530, 1, [0, 2]), (500, 40, 1, [3]))
    (tmp_path / "chat.jsonl").write_bytes(lines)
    sessions = write_sessions(
        tmp_path / "agent", turn(0, 70, [1]), turn(0, 140, [1, 2]), turn(0, 150, [1, 2])
    )
    rig = RealRig()
    try:
        await rig.serve(tiny, "u0")
        workload = Workload(url=rig.url, vocab_size=200)
        chat = await run_load(replace(workload, trace=read_trace(tmp_path / "chat.jsonl"), concurrency=1))
        agent = await run_load(replace(workload, trace=read_trace(sessions)))
    finally:
        await rig.close()
    assert (chat.completed, chat.skipped, chat.input_tokens, chat.cached_tokens) == (3, 1, 1090, 512)
    assert (agent.completed, agent.input_tokens, agent.cached_tokens) == (6, 720, 2 * (64 + 128))


@pytest.mark.parametrize(
    "pack", [bytes, lzma.compress, gzip.compress, lambda data: b"\xef\xbb\xbf" + data + b"\r\n"]
)
def test_times_are_kept_or_scaled_to_a_rate(tmp_path, pack):
    (path := tmp_path / "trace").write_bytes(
        pack(mooncake(*((ms, 9, 1, [0]) for ms in (1000, 2000, 5000, 9000))))
    )
    workload = Workload(trace=read_trace(path), requests=3)
    assert [each.at for each in plan(workload, None).requests] == [0, 1, 4]
    assert [each.at for each in plan(replace(workload, rate=2), None).requests] == [0, 0.25, 1]
    with pytest.raises(StartupError, match="none of the trace's 4 requests fits a context of 9"):
        plan(workload, 9)


def test_an_archive_has_short_pauses_and_a_session_for_each_subagent(tmp_path):
    subagent = {"t": 10, "type": "subagent", "requests": [turn(0, 64, [5]), turn(2, 64, [5])]}
    folder = write_sessions(tmp_path / "agent", turn(0, 64, [1]), subagent, turn(9000, 64, [1]))
    trace = read_trace(shutil.make_archive(tmp_path / "all", "xztar", folder))
    assert [each.at for each in trace] == [0, 0, 10, 10, 12, 12, 72, 72]
    assert len({each.session for each in trace}) == 4


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (None, "No such file"),
        (b"\n", "has no requests"),
        (mooncake((0, 9, 1, []), (1, -9, 1, [])), r"line 2 of .*input_length"),
        (b'{"requests": [{"t": 0, "in": 5}]}', "needs `in` and `out`"),
        (b"time,tokens\n0,5\n", "neither a Mooncake request nor a WEKA session"),
        (lzma.compress(mooncake((0, 9, 1, [])))[:-9], "cannot read the trace"),
    ],
    ids=["missing", "empty", "negative", "incomplete", "csv", "truncated"],
)
def test_what_is_no_trace_is_refused(tmp_path, data, words):
    if data:
        (tmp_path / "trace").write_bytes(data)
    with pytest.raises(StartupError, match=words):
        read_trace(tmp_path / "trace")


def test_the_published_traces_are_read(test_data):
    counts = {path.name.split(".")[0]: len(read_trace(path)) for path in (test_data / "traces").glob("*.xz")}
    assert counts == {"mooncake-conversation": 12031, "mooncake-synthetic": 3993, "weka-coding-agent": 624}
