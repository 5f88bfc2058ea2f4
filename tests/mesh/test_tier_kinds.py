"""For every kind of cache, a hit in each tier gives the logprobs of a cold run, and of transformers."""

from collections import Counter
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest

from kvbaton.client import request
from kvbaton.worker.kv_tiers.accounts import Account
from testing.oracle import greedy
from tests.mesh.rig import eventually
from tests.mesh.test_families import FAMILIES, ask, check
from tests.mesh.test_tiers import heard, stored
from tests.tiny_drafts import save_mtp
from tests.tiny_models import save_tiny_model
from tests.worker.distributed.test_partition import FAMILIES as DIVISIBLE
from tests.worker.kv_tiers.mooncake_server import mooncake_store, needs_mooncake
from tests.worker.runner.driving import random_tokens

PROMPT = random_tokens(300)
OPTIONS = {"kv_tokens": 1024, "chunk_tokens": 128, "reserve_tokens": 0, "max_running": 4, "dtype": "float32"}
OPTIONS |= {"host_cache_gib": 0.05, "transport": "auto"}
ON_GPU = {"device": "cuda", "transport": "grpc", "cuda_graphs": False}  # all workers share a process


def with_draft(folder):
    model = FAMILIES["qwen3_5"][0](folder)
    save_mtp(folder, model)
    return model


KINDS = {
    "full": (partial(save_tiny_model, family="qwen3"), {}),
    "window": (FAMILIES["gemma3"][0], {}),
    "latent": (FAMILIES["deepseek_v32"][0], {}),
    "sparse": (FAMILIES["minicpm"][0], {}),
    "recurrent": (FAMILIES["granitemoehybrid"][0], {}),
    "fp8": (partial(save_tiny_model, family="qwen3"), {"kv_dtype": "fp8"}),
    "draft": (with_draft, {"speculate": "mtp", "speculate_backoff": False}),
}


@pytest.fixture(autouse=True)
def always_load(monkeypatch):
    """These models are so small that computing is quicker than any load."""
    monkeypatch.setattr(Account, "patience", lambda *_: 30.0)


def logprobs(answer):
    return np.array([[each.logprob for each in position.chosen] for position in answer.logprobs])


async def forget(worker, *, host):
    """Empty the pool, after saving it to host memory or with emptying that too."""
    await eventually(lambda: worker.scheduler.idle)
    connector = worker.worker.tiers._hosts[0].connector
    connector.saver.save(connector.cache.cool(connector.cache.total))
    await eventually(lambda: not connector.saver.saving)
    connector.cache.flush()
    if host:
        connector.host.flush()
    worker.worker.heartbeat.mark_stale()


async def hit(real, worker):
    """The answer to PROMPT, and the tiers in which this worker found it."""
    before = Counter(worker.hits)
    (answer,) = await real.client.generate_batch([ask(PROMPT, 8)])
    found = Counter(worker.hits) - before
    assert found.total() == answer.cached_tokens
    return answer, dict(found)


async def swap(real, old, new, **options):
    """`old` stays, as a lender that takes no requests."""
    worker = await real.add(new, **options)
    real.workers[old].reconciler.drain()
    await eventually(lambda: worker.report().transport != "none")
    await heard()
    return worker


def cases():
    for kind in KINDS:
        yield pytest.param(kind, "disk", "cpu", marks=[pytest.mark.slow] * (kind not in ("full", "draft")))
        yield pytest.param(kind, "shared", "cpu", marks=[needs_mooncake, pytest.mark.slow])
        yield pytest.param(kind, "disk", "cuda", marks=pytest.mark.gpu)


@pytest.mark.parametrize(("kind", "storage", "device"), list(cases()))
async def test_a_hit_in_any_tier_gives_the_logprobs_of_a_cold_run(real, tmp_path, kind, storage, device):
    save, options = KINDS[kind]
    model = save(tmp_path / "model")
    options = OPTIONS | options | (ON_GPU if device == "cuda" else {})
    with mooncake_store() if storage == "shared" else nullcontext() as store:
        place = {"shared_cache": store.url} if store else {"disk_cache": str(tmp_path / "disk")}
        await real.serve(tmp_path / "model", "p1", api_server={"skip_tokenizer": True}, **options | place)
        await real.add("d1", shared_cache=None, disk_cache=None, prefix_cache=False)
        await eventually(lambda: real.dispatcher.fleet.workers == 2)
        prefill = real.workers["p1"]
        cold, found = await hit(real, prefill)
        assert not found and real.workers["d1"].report().load.pages_received
        if kind != "fp8":
            check(model, PROMPT, cold)
        answers = [await hit(real, prefill)]
        await stored(real)
        for host in (False, True):
            await forget(prefill, host=host)
            answers.append(await hit(real, prefill))
        await forget(prefill, host=False)
        answers.append(await hit(real, await swap(real, "p1", "p2", shared_cache=None, disk_cache=None)))
    assert [found for _, found in answers] == [{tier: 288} for tier in ("pool", "host", storage, "peer")]
    for answer, _ in answers:
        # They compute the same chunk from the same bytes. The cold run's chunks ended elsewhere.
        np.testing.assert_array_equal(logprobs(answer), logprobs(answers[0][0]))
        np.testing.assert_allclose(logprobs(answer), logprobs(cold), atol=0.05 if kind == "fp8" else 1e-4)
        assert answer.token_ids == cold.token_ids


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "qwen3_next", "deepseek_v3"])
async def test_tiers_serve_workers_of_other_sizes(real, tmp_path, family):
    model, disk = DIVISIBLE[family](tmp_path / "model"), {"disk_cache": str(tmp_path / "disk")}
    await real.serve(
        tmp_path / "model", "d1", api_server={"skip_tokenizer": True}, **OPTIONS, prefix_cache=False
    )
    before = None
    for index, sizes in enumerate(({"tp": 2}, {}, {"pp": 2})):
        worker = await real.add(f"p{index}", prefix_cache=True, **disk, **sizes)
        await eventually(lambda: real.dispatcher.fleet.workers == 2)
        answer, found = await hit(real, worker)
        check(model, PROMPT, answer)
        assert found == ({"disk": 288} if before else {})
        await stored(real)
        await forget(worker, host=False)
        answer, found = await hit(real, worker)
        check(model, PROMPT, answer)
        assert found == {"host": 288}
        if index < 2:
            before = await real.drain(f"p{index}")
            await eventually(lambda: real.dispatcher.fleet.workers == 1)
    answer, found = await hit(real, await swap(real, "p2", "p3", prefix_cache=True, tp=2))
    check(model, PROMPT, answer)
    assert found == {"peer": 288}


async def test_no_tier_gives_the_pages_of_other_weights_or_of_another_adapter(real, checkpoints, tmp_path):
    options = OPTIONS | {"disk_cache": str(tmp_path), "load_roots": str(checkpoints), "max_adapters": 1}
    await real.serve(checkpoints / "text", "u1", **options)
    worker, prompt = real.workers["u1"], list(range(10, 100))

    async def cached(**options):
        (answer,) = await real.client.generate_batch(
            [request(prompt, max_tokens=8, temperature=0, ignore_eos=True, **options)]
        )
        await stored(real)
        await forget(worker, host=False)
        return answer.cached_tokens, list(answer.token_ids)

    assert [(await cached())[0] for _ in range(2)] == [0, 80]
    for name in "ab":  # one name, and other contents
        await real.client.load_adapter("tuned", checkpoints / name)
        assert [(await cached(model="tuned"))[0] for _ in range(2)] == [0, 80]
        await real.client.unload_adapter("tuned")
    await real.client.release_memory()
    await real.client.resume_memory()
    await eventually(lambda: real.dispatcher.fleet.workers == 1)
    assert await cached() == (80, greedy(str(checkpoints / "text"), prompt, 8))
    await real.client.load_weights(checkpoints / "retrained")
    expected = greedy(str(checkpoints / "retrained"), prompt, 8)
    assert [await cached() for _ in range(2)] == [(0, expected), (80, expected)]
