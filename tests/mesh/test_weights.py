"""Weight updates, pauses and released memory, across a fleet."""

import asyncio
import shutil
from itertools import repeat

import pytest
import torch
from grpc import StatusCode
from safetensors.torch import load_file, save_file

from kvbaton import trainer
from kvbaton.client import Client
from kvbaton.v1.admin_pb2 import TensorInfo, TensorPart, UpdateWeightsRequest
from kvbaton.v1.mesh_pb2 import WORKER_STATE_STALE, WORKER_STATE_UPDATING
from testing.oracle import greedy
from tests.mesh.rig import eventually
from tests.mesh.test_requests import GREEDY, PROMPT, refusal

NORM = "model.norm.weight"


@pytest.fixture
async def mesh(real, checkpoints, tmp_path):
    await real.serve(checkpoints / "text", "p1", "d1", load_roots=f"{checkpoints},{tmp_path}")
    real.old, real.new = (greedy(str(checkpoints / name), PROMPT, 8) for name in ("text", "retrained"))
    real.tensors = load_file(checkpoints / "retrained" / "model.safetensors")
    with Client(real.address) as client:
        real.train = lambda call, *more, **options: asyncio.to_thread(call, client, *more, **options)
        yield real


async def ask(mesh):
    answer = await mesh.client.generate(PROMPT, max_tokens=8, **GREEDY)
    return list(answer.token_ids), answer.weight_version


async def from_disk(mesh, checkpoints):
    return await mesh.client.load_weights(checkpoints / "retrained", version="v2")


async def from_tensors(mesh, checkpoints):
    return await mesh.train(trainer.send_weights, mesh.tensors, version="v2")


async def from_a_broadcast(mesh, checkpoints):
    return await mesh.train(trainer.broadcast_weights, mesh.tensors, host="127.0.0.1", version="v2")


@pytest.mark.parametrize("update", [from_disk, from_tensors, from_a_broadcast])
async def test_an_update_reaches_every_worker_and_empties_the_caches(mesh, checkpoints, update):
    assert await ask(mesh) == (mesh.old, "0")
    assert await update(mesh, checkpoints) == "v2"
    workers = (await mesh.client.status()).workers
    assert {(each.state, each.weight_version, each.pages_cached) for each in workers} == {("ready", "v2", 0)}
    received = mesh.workers["d1"].report().load.pages_received
    assert await ask(mesh) == (mesh.new, "v2")
    assert mesh.workers["d1"].report().load.pages_received == received + 10
    for name in mesh.workers:
        assert torch.equal(await mesh.train(trainer.read_weight, NORM, worker=name), mesh.tensors[NORM])


async def test_a_running_stream_ends_on_its_own_weights_and_new_requests_wait(mesh, checkpoints, tmp_path):
    decode = mesh.workers["d1"]
    decode.model.gate.clear()
    running = asyncio.ensure_future(ask(mesh))
    await eventually(lambda: decode.scheduler.in_flight)
    latest = shutil.copytree(checkpoints / "retrained", tmp_path / "latest")
    updating = asyncio.ensure_future(mesh.client.load_weights(latest, version="v2"))
    await eventually(lambda: decode.report().state == WORKER_STATE_UPDATING)
    await eventually(lambda: mesh.workers["p1"].report().fingerprint["weight_version"] == "v2")
    (latest / "model.safetensors").write_bytes(b"")  # the trainer has begun its next checkpoint
    late = asyncio.ensure_future(ask(mesh))
    await asyncio.sleep(0.5)
    assert not (late.done() or updating.done())
    decode.model.gate.set()
    assert await asyncio.gather(running, late, updating) == [(mesh.old, "0"), (mesh.new, "v2"), "v2"]


@pytest.mark.parametrize("updated", [False, True])
async def test_a_paused_stream_outlasts_the_outage_timeout_and_goes_on_with_the_weights_of_then(
    real, checkpoints, updated
):
    await real.serve(
        checkpoints / "text", "p1", "d1", load_roots=str(checkpoints), api_server={"outage_timeout": 0.5}
    )
    real.workers["d1"].model.delay, chunks = 0.05, []

    async def read():
        async for chunk in real.client.stream(PROMPT, max_tokens=60, **GREEDY):
            chunks.append(chunk)

    reading = asyncio.ensure_future(read())
    await eventually(lambda: len(chunks) > 3)
    await real.client.pause_generation()
    assert await real.states() == {"p1": "paused", "d1": "paused"}
    await real.client.release_memory()
    before = [token for chunk in chunks for token in chunk.token_ids]
    await asyncio.sleep(1)
    await real.client.resume_memory("weights")
    if updated:
        assert await real.client.load_weights(checkpoints / "retrained") == "1"
    await real.client.resume_memory()
    assert sum(len(chunk.token_ids) for chunk in chunks) == len(before)
    real.workers["d1"].model.delay = 0
    await real.client.continue_generation()
    await reading
    rest = greedy(str(checkpoints / ("retrained" if updated else "text")), PROMPT + before, 60 - len(before))
    assert [token for chunk in chunks for token in chunk.token_ids] == before + rest
    assert (chunks[0].weight_version, chunks[-1].weight_version) == ("0", str(int(updated)))


async def test_a_new_worker_copies_the_weights_from_a_peer_or_stays_unready(mesh, checkpoints):
    await from_tensors(mesh, checkpoints)
    await mesh.add("u1")
    await mesh.kill("p1")
    await mesh.kill("d1")
    assert await ask(mesh) == (mesh.new, "v2")
    await mesh.kill("u1")
    alone = mesh.workers["u2"] = await mesh.build("u2")
    mesh.launch("u2")
    await eventually(lambda: alone.report().state == WORKER_STATE_STALE and mesh.dispatcher.fleet.resting)
    assert not mesh.dispatcher.fleet.max_length
    partial = mesh.train(trainer.send_weights, {NORM: mesh.tensors[NORM]})
    assert "must bring every weight" in (await refusal(partial)).message
    assert "update-weights original" in (await mesh.client.status()).warnings[0]
    assert await mesh.client.load_weights("original") == "2"
    assert await ask(mesh) == (mesh.old, "2")


async def test_with_no_peer_a_worker_reads_the_checkpoint_again_unless_that_has_changed(
    mesh, checkpoints, tmp_path
):
    shutil.copytree(checkpoints / "retrained", tmp_path / "latest")
    await mesh.client.load_weights(tmp_path / "latest")
    await mesh.kill("p1")
    await mesh.kill("d1")
    await mesh.add("u1")
    assert await ask(mesh) == (mesh.new, "1")
    await mesh.kill("u1")
    mesh.tensors["model.embed_tokens.weight"][30, 7] += 1
    save_file(mesh.tensors, tmp_path / "latest" / "model.safetensors", {"format": "pt"})
    late = mesh.workers["u2"] = await mesh.build("u2")
    mesh.launch("u2")
    await eventually(lambda: late.report().state == WORKER_STATE_STALE)
    await asyncio.sleep(1.2)
    assert late.report().state == WORKER_STATE_STALE


async def test_a_worker_whose_write_fails_serves_nothing_until_it_has_whole_weights(
    mesh, checkpoints, monkeypatch
):
    controls, states = mesh.workers["d1"].controls, []
    apply = controls.apply

    def fail_once(staged):
        states.append(mesh.workers["d1"].report().state)
        if len(states) == 1:
            parts = controls.stage_parts()
            parts.add(TensorPart(info=TensorInfo(name=NORM, dtype="float32", shape=[64]), data=bytes(256)))
            apply(parts.finish())
            raise OSError("the disk went away")
        apply(staged)

    monkeypatch.setattr(controls, "apply", fail_once)
    assert (
        "d1: writing the weights failed: the disk went away"
        in (await refusal(from_tensors(mesh, checkpoints))).message
    )
    assert await ask(mesh) == (mesh.new, "v2")
    await eventually(lambda: mesh.dispatcher.fleet.workers == 2 and len(states) == 2)
    await mesh.kill("p1")
    assert await ask(mesh) == (mesh.new, "v2")


async def test_a_bad_update_is_named_and_changes_nothing(mesh, checkpoints, tmp_path):
    good = {name: tensor for name, tensor in mesh.tensors.items() if name != NORM}

    def cut_off():
        yield UpdateWeightsRequest(
            part=TensorPart(info=TensorInfo(name=NORM, dtype="float32", shape=[64]), data=bytes(256))
        )
        yield UpdateWeightsRequest(part=TensorPart())
        raise KeyError("the trainer's own error")

    for call, words in [
        (mesh.train(trainer.send_weights, good | {NORM: torch.ones(65)}), NORM),
        (mesh.train(trainer.send_weights, good | {"model.extra": torch.ones(3)}), "model.extra"),
        (mesh.train(trainer.broadcast_weights, good | {NORM: torch.ones(2, 32)}, host="127.0.0.1"), NORM),
        (mesh.train(trainer.send_weights, good, version="two words"), "version"),
        (mesh.train(trainer.read_weight, "model.extra"), "model.extra"),
        (mesh.client.load_weights(checkpoints / "vision"), "idefics3"),
        (mesh.client.load_weights(tmp_path), "config.json"),
        (mesh.client.load_weights(tmp_path.parent), "--load-roots"),
        (mesh.client.update_weights([]), "source"),
        (mesh.client.release_memory("everything"), "tags"),
        (mesh.client.release_memory(worker="d9"), "d9"),
    ]:
        assert words in (await refusal(call)).message
    with pytest.raises(KeyError):
        await mesh.client.update_weights(cut_off())
    assert await ask(mesh) == (mesh.old, "0")


@pytest.mark.parametrize(("version", "words"), [("", "model.extra"), ("two words", "version")])
async def test_a_refusal_that_crosses_a_write_keeps_its_cause(mesh, version, words):
    """The workers refuse the first, and the tokenizer the second, while parts still flow."""
    part = TensorPart(info=TensorInfo(name="model.extra", dtype="float32", shape=[1]), data=bytes(4))
    for _ in range(60):
        error = await refusal(
            mesh.client.update_weights(repeat(UpdateWeightsRequest(part=part, version=version)))
        )
        assert error.code == StatusCode.INVALID_ARGUMENT, error
        assert words in error.message


async def test_memory_is_released_only_when_idle_and_a_released_worker_gets_no_traffic(mesh):
    decode = mesh.workers["d1"]
    decode.model.gate.clear()
    running = asyncio.ensure_future(ask(mesh))
    await eventually(lambda: decode.scheduler.in_flight)
    error = await refusal(mesh.client.release_memory())
    assert (error.code, error.message) == (StatusCode.FAILED_PRECONDITION, "d1: requests are running")
    assert await mesh.states() == {"p1": "ready", "d1": "ready"}
    decode.model.gate.set()
    await running

    await mesh.client.release_memory(worker="d1")
    assert await mesh.states() == {"p1": "ready", "d1": "released"}
    decode.model.computed_tokens = 0
    assert (await ask(mesh), decode.model.computed_tokens) == ((mesh.old, "0"), 0)
    await mesh.client.release_memory("kv_cache")
    await eventually(lambda: mesh.dispatcher.fleet.resting == 2)
    await mesh.client.resume_memory()
    await eventually(lambda: mesh.dispatcher.fleet.workers == 2)
    assert await ask(mesh) == (mesh.old, "0")
    assert decode.model.computed_tokens


async def test_a_prompt_is_scored_by_one_version_though_a_pause_and_an_update_cut_it_in_two(
    mesh, checkpoints
):
    def score():
        return mesh.client.generate(PROMPT * 4, n=2, max_tokens=0, logprobs=0, prompt_logprobs_from=1)

    mesh.workers["p1"].model.delay, mesh.workers["p1"].model.computed_tokens = 0.2, 0
    scoring = asyncio.ensure_future(score())
    await eventually(lambda: mesh.workers["p1"].model.computed_tokens >= 128)
    await mesh.client.pause_generation()
    await from_disk(mesh, checkpoints)
    assert not scoring.done()
    mesh.workers["p1"].model.delay = 0
    await mesh.client.continue_generation()
    first, expected = await scoring, [each.token.logprob for each in (await score()).prompt_logprobs]
    for answer in (first, *first.more_samples):
        assert answer.weight_version == "v2"
        assert [each.token.logprob for each in answer.prompt_logprobs] == pytest.approx(expected, abs=1e-3)


async def test_a_reader_that_stalls_holds_up_no_update_and_gets_no_mixed_weights(mesh, checkpoints):
    parts = mesh.workers["d1"].reconciler.weights.read("", "")
    await anext(parts)
    await asyncio.wait_for(from_disk(mesh, checkpoints), 20)
    assert (await refusal(anext(parts))).code == StatusCode.ABORTED


async def test_a_broadcast_leaves_out_a_worker_that_is_draining(mesh, checkpoints):
    decode = mesh.workers["d1"]
    decode.model.gate.clear()
    running = asyncio.ensure_future(ask(mesh))
    await eventually(lambda: decode.scheduler.in_flight)
    decode.worker.leave.set()
    await eventually(lambda: mesh.dispatcher.fleet.workers == 1)
    assert await from_a_broadcast(mesh, checkpoints) == "v2"
    decode.model.gate.set()
    assert (await running, await ask(mesh)) == ((mesh.old, "0"), (mesh.new, "v2"))
