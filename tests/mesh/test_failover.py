import asyncio
import time

import pytest

from kvbaton.errors import RequestError
from kvbaton.observability.request_dump import read_dump
from tests.mesh.rig import eventually


def busy(rig, role):
    return next(
        (name for name, parts in rig.workers.items() if name[0] == role and not parts.scheduler.idle), None
    )


@pytest.mark.parametrize(
    ("victim", "stage"),
    [("p", "paired"), ("p", "transfer"), ("d", "paired"), ("d", "transfer"), ("d", "decoding")],
)
async def test_a_stream_survives_a_death_at_any_stage(rig, victim, stage):
    await rig.start("p1", "p2", "d1", "d2", delay=0.003)
    for name, parts in rig.workers.items():
        if stage == "paired" and name[0] == "p":
            parts.model.gate.clear()
        if stage == "transfer":
            parts.model.landing_gate.clear()
    stream = rig.submit(40, 80)
    await eventually(lambda: stage == "decoding" or busy(rig, "p"))
    if stage == "transfer":
        await eventually(lambda: any(parts.model.landing for parts in rig.workers.values()))
    if stage == "decoding":
        await rig.read(stream, 10)
    await rig.kill(busy(rig, victim))
    for parts in rig.workers.values():
        parts.model.gate.set()
        parts.model.landing_gate.set()
    await rig.read(stream)
    await rig.assert_clean()


@pytest.mark.parametrize("victim", ["p1", "d1"])
async def test_with_one_role_gone_the_other_does_both_jobs_and_says_so(rig, victim, caplog):
    await rig.start("p1", "d1", delay=0.003)
    streams = await rig.read_all([rig.submit(20, 60) for _ in range(4)], 3)
    await rig.kill(victim)
    await rig.read_all([*streams, rig.submit()])
    await eventually(lambda: "do both jobs" in caplog.text)
    await rig.assert_clean()


@pytest.mark.parametrize("name", ["p1", "d1"])
async def test_a_new_process_at_the_same_address_is_a_new_peer(rig, name):
    await rig.start("p1", "d1")
    for _ in range(3):
        port = rig.workers[name].port
        await rig.kill(name)
        await eventually(lambda: rig.dispatcher.fleet.workers == 1)
        await rig.add(name, port=port)
        await eventually(lambda: rig.dispatcher.fleet.workers == 2)
        before = rig.workers["d1"].report().load.pages_received
        await rig.read(rig.submit(8))
        assert rig.workers["d1"].report().load.pages_received == before + 2


async def test_a_dead_worker_that_is_still_listed_costs_no_attempt(rig):
    await rig.start("u1", "u2", api_server={"max_attempts": 1})
    await rig.kill("kvstore0")  # so that nobody strikes it off
    await rig.kill("u1")
    await rig.read_all([rig.submit() for _ in range(6)])


async def test_a_request_that_kills_workers_gets_a_bounded_number(rig, tmp_path):
    await rig.start("u1", "u2", "u3", "u4", "u5", api_server={"record_dir": str(tmp_path)})
    for parts in rig.workers.values():
        parts.model.gate.clear()
    poison = rig.submit([6, 6, 6])
    for _ in range(3):
        await eventually(lambda: busy(rig, "u"))
        await rig.kill(busy(rig, "u"))
    with pytest.raises(RequestError, match="even alone: 3 attempts failed; the last: lost u"):
        await poison.next()
    assert not busy(rig, "u")
    await rig.dispatcher.close()
    assert [[entry.token_ids for entry in read_dump(path)] for path in tmp_path.iterdir()] == [
        [[6, 6, 6]]
    ] * 3


async def test_a_stream_waits_for_a_replacement_and_fails_clearly_if_none_comes(rig):
    await rig.start("u1", delay=0.003, api_server={"outage_timeout": 1.5})
    stream = await rig.read(rig.submit(10, 500), 20)
    await rig.kill("u1")
    await rig.add("u2", delay=0.003)
    await rig.read(stream, len(stream.got) + 50)
    await rig.kill("u2")
    with pytest.raises(RequestError, match="no worker is ready"):
        await rig.read(stream)
    assert stream.got == stream.expected[: len(stream.got)]
    assert rig.dispatcher.fleet.max_length == 0


async def test_a_stream_stays_on_its_fingerprint(rig):
    await rig.start("u1", delay=0.003, api_server={"outage_timeout": 0.5})
    stream = await rig.read(rig.submit(10, 500), 5)
    await rig.add("u2", page_size=8)
    await rig.kill("u1")
    with pytest.raises(RequestError, match="no worker is ready"):
        await rig.read(stream)
    await rig.read(rig.submit())


@pytest.mark.parametrize("service", ["kvstore0", "scheduler0"])
async def test_a_restart_of_the_store_or_the_scheduler_stops_nothing(rig, service):
    await rig.start("p1", "d1", delay=0.005, max_running=4, api_server={"max_attempts": 1})
    streams = [rig.submit(40, 100) for _ in range(8)]  # running, in their handoff, and queued
    await rig.read(streams[0], 2)
    await rig.kill(service)
    streams.append(rig.submit())
    await rig.read(streams[0], 30)
    await rig.restart(service)
    await rig.read_all(streams)
    await rig.assert_clean()
    before = rig.workers["d1"].report().load.pages_received
    await rig.read(rig.submit(8))
    assert rig.workers["d1"].report().load.pages_received == before + 2  # handoffs are back


async def test_with_replicas_handoffs_go_on_while_any_one_is_down(rig):
    await rig.start("p1", "d1", replicas=2, api_server={"max_attempts": 1})
    for service in ("kvstore0", "scheduler0", "kvstore1", "scheduler1"):
        await rig.kill(service)
        before = rig.workers["d1"].report().load.pages_received
        await rig.read_all([rig.submit(8) for _ in range(6)])
        assert rig.workers["d1"].report().load.pages_received >= before + 12
        await rig.restart(service)


@pytest.mark.slow
async def test_new_workers_get_work_and_churn_leaves_no_link_behind(rig):
    await rig.start("p1", "d1")
    for index in range(2, 26):
        name = f"{'pd'[index % 2]}{index}"
        newcomer = await rig.add(name)
        await eventually(lambda: rig.dispatcher.fleet.workers == 3)
        await rig.read_all([rig.submit(8, 3) for _ in range(4)])
        assert newcomer.model.computed_tokens
        await rig.kill(name)
        await eventually(lambda: rig.dispatcher.fleet.workers == 2)
    await eventually(lambda: len(rig.dispatcher._workers._links) == 2)
    await eventually(lambda: len(rig.workers["d1"].worker.peers._links) == 2)  # its peer, and itself
    await rig.assert_clean()


async def test_a_smaller_stand_in_carries_a_long_stream_until_decode_is_back(rig):
    await rig.start("d1", delay=0.002)
    await rig.add("p1", pages=25)
    stream = await rig.read(rig.submit(10, 1590), 5)
    await rig.kill("d1")
    await rig.read(stream, 90)
    await eventually(lambda: rig.dispatcher.fleet.stand_in)
    assert rig.dispatcher.fleet.max_length == 1600
    too_long_for_now = rig.submit(200)
    await rig.add("d2")
    await rig.read_all([stream, too_long_for_now])


async def test_time_in_a_working_queue_is_no_outage(rig):
    await rig.start("u1", max_running=1, api_server={"outage_timeout": 2})
    rig.workers["u1"].model.gate.clear()
    streams = [rig.submit(), rig.submit()]
    for _ in range(2):
        await asyncio.sleep(0.2)
        await rig.kill("scheduler0")
        await rig.restart("scheduler0")
        await asyncio.sleep(2.2)
    rig.workers["u1"].model.gate.set()
    await rig.read_all(streams)


async def test_without_a_store_the_scheduler_still_learns_of_load_and_death(rig):
    await rig.start("u1", max_running=1)
    rig.workers["u1"].model.gate.clear()
    stream = rig.submit()
    await eventually(lambda: rig.dispatcher.fleet.running)
    await rig.kill("scheduler0")
    await rig.restart("scheduler0")
    # The new scheduler knows of that request from heartbeats alone.
    await eventually(lambda: rig.dispatcher.fleet.running)
    await rig.kill("kvstore0")
    rig.workers["u1"].model.gate.set()
    await rig.read_all([stream, rig.submit()])
    await rig.kill("u1")
    await eventually(lambda: rig.dispatcher.fleet.max_length == 0)


async def test_a_store_that_was_frozen_reports_the_dead_and_not_the_workers_that_hung_up_on_it(rig, caplog):
    await rig.start("u1", "u2", store={"peer_timeout": 3})
    caplog.set_level("INFO", "kvbaton.scheduler")
    time.sleep(1.6)  # the store shares this event loop
    for outbox in rig.workers["u1"].worker.heartbeat._outboxes:
        outbox.close()
    await rig.kill("u2")
    await eventually(lambda: "u2 has left" in caplog.messages)
    assert "u1 has left" not in caplog.messages
    assert [worker.id for worker in (await rig.status()).workers] == ["u1"]


async def test_tokenizers_spread_over_scheduler_replicas_and_take_up_a_new_one(rig):
    await rig.start("u1", replicas=2)
    await rig.kill("scheduler1")
    links = [(await rig.add_tokenizer()).scheduler for _ in range(24)]
    before = [link.stub for link in links]
    await rig.restart("scheduler1")
    assert 0 < sum(link.stub is not stub for link, stub in zip(links, before, strict=True)) < 24
    await rig.read_all([rig.submit(dispatcher=each) for each in rig.dispatchers])


async def test_a_rollout_to_another_kv_layout_under_load_changes_no_stream(rig):
    await rig.start("p1", "d1", delay=0.003, api_server={"max_attempts": 1})
    streams = []

    async def traffic():
        while True:
            streams.append(rig.submit(30, 40))
            await asyncio.sleep(0.03)

    load = asyncio.create_task(traffic())
    for new, old in (("p2", "p1"), ("d2", "d1")):
        await rig.add(new, page_size=8, delay=0.003)
        await asyncio.sleep(0.3)
        await rig.drain(old)
    await asyncio.sleep(0.3)
    load.cancel()
    await rig.read_all(streams)
    assert rig.workers["d2"].report().load.pages_received
    await rig.assert_clean()
