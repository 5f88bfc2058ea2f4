import os
import signal

import pytest

from benchmarks import chaos, placement, serving, soak
from benchmarks.workloads import Sizes
from testing import oracle
from testing.served import Served, metrics, wait_until
from tests.e2e.probes import ON_CPU, kvbaton

SAMPLED = {"max_tokens": 800, "ignore_eos": True, "temperature": 1, "top_p": 0.9, "seed": 5}
SAMPLED |= {"frequency_penalty": 0.01, "repetition_penalty": 1.1}  # their state must move too


@pytest.fixture(scope="module")
def mesh(tiny):
    with Served(tiny, "--device", "cpu", *chaos.SPLIT, *chaos.SERVICES, *chaos.ENGINE) as mesh:
        yield mesh


@pytest.fixture(scope="module")
def undisturbed(mesh):
    tokens = list(mesh.client.generate([5, 6, 7], **SAMPLED).token_ids)
    wait_until(lambda: mesh.pages_held() == 0)
    return tokens


# The drain is first: a worker that was frozen is avoided for longer than a fast machine needs to end the stream.
@pytest.mark.parametrize("fault", ["drain", "kill", "freeze"])
def test_a_sampled_stream_outlives_its_decode_worker(mesh, undisturbed, fault):
    wait_until(lambda: len(mesh.ready()) == 4, 120)
    before = metrics(mesh.url)
    chunks = mesh.client.stream([5, 6, 7], **SAMPLED)
    tokens = [*next(chunks).token_ids, *next(chunks).token_ids]
    (worker,) = [each for each in mesh.workers().values() if each.role == "decode" and each.running]
    if fault == "drain":
        mesh.client.drain(worker.id)
    else:
        os.kill(worker.pid, signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
    try:
        tokens += [token for chunk in chunks for token in chunk.token_ids]
    finally:
        if fault == "freeze":
            os.kill(worker.pid, signal.SIGCONT)
    counter = "kvbaton_migrations_total" if fault == "drain" else "kvbaton_failovers_total"
    assert tokens == undisturbed
    assert mesh.client.generate([5, 6, 7], **SAMPLED | {"max_tokens": 20}).token_ids == undisturbed[:20]
    assert metrics(mesh.url)[counter] == before[counter] + 1


def test_draining_an_unknown_worker_names_the_known_ones(mesh):
    result = kvbaton("drain", "decode-9", "--address", mesh.address)
    assert result.returncode == 1
    assert "no worker is called 'decode-9'; known: decode-" in result.stderr


def test_an_operator_changes_a_role_and_status_shows_it_with_the_speed_of_the_link(mesh):
    wait_until(lambda: len(mesh.ready()) == 4 and all(each.link_speed for each in mesh.workers().values()))
    for role, shown in (("unified", "unified"), ("auto", "prefill")):
        assert kvbaton("role", "prefill-1", role, "--address", mesh.address).returncode == 0
        assert mesh.workers()["prefill-1"].role == shown


@pytest.mark.slow
@pytest.mark.timeout(600)
async def test_every_fault_on_every_kind_of_service_loses_and_changes_nothing(mesh):
    tally = await chaos.Chaos(mesh, seed=1).run(requests=100, faults=1, concurrency=6)
    assert (tally.failed, tally.changed, tally.pages_held) == (0, 0, 0), (tally, mesh.log[-20_000:])
    assert len(tally.faults_on_live_streams | tally.other_faults) == 17
    assert {"kill decode", "freeze decode", "terminate decode", "reassign decode"} <= set(
        tally.faults_on_live_streams
    )
    assert tally.outlived_their_tokenizer and "LEAK" not in mesh.log


@pytest.mark.slow
@pytest.mark.timeout(600)
async def test_the_soak_spares_a_replica_of_each_service_and_follows_its_memory(mesh, monkeypatch):
    monkeypatch.setattr(soak.Soak, "PAUSE_SECONDS", 0.2)
    wait_until(lambda: len(mesh.ready()) == 4, 120)
    before = mesh.pids()
    report = await soak.Soak(mesh, seed=1).run(requests=100, faults=1, concurrency=6)
    assert (report.failed, report.changed, report.pages_held) == (0, 0, 0), report
    assert report.over_http and report.abandoned and report.compared
    assert {name for name, pid in mesh.pids().items() if pid == before[name]} == set(report.growth_mib)


def test_a_soak_fails_if_memory_grows_in_its_second_half():
    def passed(tenths):
        return soak.SoakReport(memory_mib={"flat": [50] * 10, "other": tenths}).passed

    assert passed([100, 200, 300, 310, *[311] * 6]) and not passed(list(range(300, 310)))


def test_a_real_change_is_not_taken_for_a_tie(tiny, monkeypatch):
    right = oracle.greedy(tiny, [1, 2, 3], 5)
    wrong = [*right[:3], right[3] ^ 1, 0]
    assert not oracle.differ_at_a_tie(tiny, [1, 2, 3], right, wrong, {"temperature": 0})
    monkeypatch.setattr(oracle, "ROUNDING", 100)
    assert oracle.differ_at_a_tie(tiny, [1, 2, 3], right, wrong, {"temperature": 0})


@pytest.mark.slow
def test_the_serving_benchmark_runs(tiny):
    sizes = Sizes(
        8, 20, 40, 6, 4, 4, 3, 40, 2, 40, disturbing_seconds=0.05, repeats=1, vocabulary=1000, curve=True
    )

    def serve(*layout):
        return Served(tiny, *ON_CPU, *layout)

    assert serving.split(serve, sizes)["pages_received"] > 10
    assert serving.drain(serve, sizes)["pages_moved"] >= 9


def test_placement_by_prefix_beats_round_robin_on_conversations():
    traffic = placement.Traffic(workers=40, conversations=200)
    ours, theirs = (
        placement.simulate(traffic, each)["prefill_hit_rate"] for each in ("index", "round robin")
    )
    assert ours > 0.6 > 0.4 > theirs
