"""Qwen's vision models through disaggregated workers, against transformers, whatever happens to a request."""

import asyncio
import base64
import json

import pytest
import torch
from anthropic import AsyncAnthropic
from openai import BadRequestError

from kvbaton.tokenizer.dispatch.request_stream import FAILOVERS, MIGRATIONS
from kvbaton.worker.multimodal.grid_tower import GridTower
from kvbaton.worker.server.convert import SharedInputs
from tests.mesh.features import picture
from tests.mesh.rig import eventually
from tests.mesh.test_requests import refusal
from tests.tiny_models import save_tiny_adapter
from tests.tiny_qwen_vl import FAMILIES, PAD, Oracle, rewrite_weights, save_from_config, save_tiny_qwen_vl
from tests.worker.models.test_published import shrunk

SCORED = list(range(0, 250, 5))
OPTIONS = {"temperature": 0, "ignore_eos": True, "logprobs": 0, "logprob_token_ids": SCORED}
OPTIONS["allowed_token_ids"] = range(3, 259)  # the bytes
slow = pytest.mark.slow


def image(seed, size):
    return {"type": "image", "image": picture(seed, size)}


def text(words):
    return {"type": "text", "text": words}


def user(*parts):
    return {"role": "user", "content": list(parts)}


def url_of(part):
    return "data:image/png;base64," + base64.b64encode(part["image"]).decode()


CHAT = [user(image(0, (59, 37)), text("and"), image(1, (9, 70)), image(2, (150, 100)), text("Which?"))]


async def ask(real, oracle, chat=CHAT, max_tokens=6, **options):
    answer = await real.client.generate(chat, max_tokens=max_tokens, **OPTIONS | options)
    oracle.check(chat, answer, SCORED)
    return answer


@pytest.fixture
def encoded(monkeypatch):
    """The size of each image that a tower starts on."""
    sizes, encode = [], GridTower.encode

    def counting(self, images):
        sizes.extend(tuple(each.shape[:2]) for each in images)
        return encode(self, images)

    monkeypatch.setattr(GridTower, "encode", counting)
    return sizes


@pytest.mark.parametrize(
    "family",
    [name if name in ("qwen3_vl", "qwen3_5") else pytest.param(name, marks=slow) for name in FAMILIES],
)
async def test_logprobs_match_cold_and_after_a_hit_a_preemption_a_migration_and_a_failover(
    real, tmp_path, encoded, family
):
    oracle = save_tiny_qwen_vl(tmp_path, family)
    await real.serve(tmp_path, "p1", "d1", chunk_tokens=37, reserve_tokens=0, swap_gib=0)
    cold, hit = await ask(real, oracle), await ask(real, oracle)
    assert (cold.cached_tokens, len(encoded)) == (0, 3) and hit.cached_tokens >= 176
    assert real.workers["d1"].report().load.pages_received

    async def disturbed(name):
        decode = real.workers[name]
        decode.model.delay, decode.model.computed_tokens = 0.05, 0
        both = asyncio.gather(*(ask(real, oracle, max_tokens=36, cache_salt=name + each) for each in "ab"))
        await eventually(lambda: decode.report().load.running == 2)
        await eventually(lambda: all(each.num_output_tokens > 2 for each in decode.scheduler.admitted))
        return decode, both

    decode, answering = await disturbed("d1")
    with decode.pages_taken():  # as if other requests had grown
        decode.model.delay = 0
        await eventually(lambda: decode.report().load.retractions)
    assert any(answer.retractions for answer in await answering)

    for old, new, end, counter in (("d1", "d2", real.drain, MIGRATIONS), ("d2", "d3", real.kill, FAILOVERS)):
        before, (decode, answering) = counter._value.get(), await disturbed(old)
        decode.model.gate.clear()
        await real.add(new)
        await eventually(lambda: real.dispatcher.fleet.workers == 3)
        decode.model.gate.set()
        await end(old)
        await answering
        await eventually(lambda counter=counter, before=before: counter._value.get() == before + 2)


async def test_an_agents_old_screenshots_are_not_decoded_sent_or_encoded_again(
    real, tmp_path, encoded, monkeypatch
):
    from kvbaton.tokenizer.multimodal import decoding

    oracle, decoded, sent = save_tiny_qwen_vl(tmp_path, "qwen2_5_vl"), [], []
    decode, add = decoding.decode, SharedInputs.add_media
    monkeypatch.setattr(decoding, "decode", lambda *given: decoded.append(1) or decode(*given))
    monkeypatch.setattr(
        SharedInputs, "add_media", lambda *given: sent.append(len(given[1].data)) or add(*given)
    )
    monkeypatch.setattr("kvbaton.tokenizer.dispatch.media.MESSAGE_BYTES", 1000)
    await real.serve(tmp_path, "p1", "d1")
    shots = [user(image(seed, (64, 40))) for seed in range(4)]
    for turn in range(4):  # it keeps the last two, so no prefix is cached
        await ask(real, oracle, shots[max(0, turn - 1) : turn + 1], 2)
    assert (len(decoded), len(encoded), sum(sent), max(sent)) == (4, 4, 2 * 4 * 64 * 40 * 3, 1000)
    await ask(real, oracle, shots[-1:], 2, cache_salt="another tenant")
    assert (len(decoded), len(encoded)) == (5, 5)


async def test_samples_sessions_and_grids_without_an_image_cache(real, tmp_path):
    from PIL import Image

    from tests.tokenizer.multimodal.test_images import saved

    oracle = save_tiny_qwen_vl(tmp_path, "qwen3_vl")
    await real.serve(tmp_path, "p1", "d1", api_server={"image_cache_mib": 0})
    first = await real.client.generate(CHAT, max_tokens=4, n=3, **OPTIONS | {"temperature": 1, "seed": 1})
    for sample in (first, *first.more_samples):
        oracle.check(CHAT, sample, SCORED)
    for size in ((64, 32), (32, 64)):  # the same bytes and as many tokens
        flat = [user({"type": "image", "image": saved(Image.new("RGB", size, "red"))}, text("x" * 20))]
        assert not (await ask(real, oracle, flat)).cached_tokens
    session = await real.client.open_session()
    turn = await ask(real, oracle, session_id=session, allowed_token_ids=range(70, 90))
    more = [user(image(5, (40, 40)))]
    answer = await real.client.generate(more, max_tokens=4, session_id=session, **OPTIONS)
    oracle.check([*CHAT, {"role": "assistant", "content": turn.text}, *more], answer, SCORED)
    assert answer.cached_tokens >= 192
    for parts in real.workers.values():
        await eventually(
            lambda parts=parts: not any(each.shared_inputs.media for each in parts.connections.open)
        )


@pytest.mark.parametrize("faster", [{"layerwise_tokens": 16}, {"speculate": "ngram"}, {}])
async def test_a_stream_goes_on_beside_an_image_on_one_worker(real, tmp_path, faster):
    oracle = save_tiny_qwen_vl(tmp_path, "qwen3_vl")
    await real.serve(tmp_path, "u1", **faster)
    pace = real.workers["u1"].model
    pace.delay = 0.01
    stream = asyncio.ensure_future(ask(real, oracle, [user(image(9, (30, 20)))], 80))
    await eventually(lambda: any(each.num_output_tokens for each in real.workers["u1"].scheduler.admitted))
    pace.steps.clear()
    await ask(real, oracle, max_tokens=20)
    pace.delay = 0
    await stream
    sliced = [step for step in pace.steps if step.tower and not step.tower.encodes[-1].image.data]
    assert len(sliced) > 3 and all(step.rows for step in sliced)
    assert any(step.layers for step in pace.steps) == ("layerwise_tokens" in faster)


async def test_adapters_and_weight_updates(real, tmp_path):
    oracle, retrained = (save_tiny_qwen_vl(tmp_path / f"{seed}", "qwen2_5_vl", seed=seed) for seed in (0, 1))
    modules = r".*language_model.*(q|v|down)_proj"
    adapted = save_tiny_adapter(tmp_path / "decoder", oracle.model, 1, target_modules=modules)
    whole = save_tiny_adapter(tmp_path / "whole", oracle.model, 1)
    await real.serve(tmp_path / "0", "p1", "d1", max_adapters=2, load_roots=str(tmp_path))
    for name in ("decoder", "whole"):
        await real.client.load_adapter(name, tmp_path / name)
    await ask(real, oracle)
    await ask(real, Oracle(oracle.folder, adapted), model="decoder")
    await ask(real, Oracle(oracle.folder, whole), [{"role": "user", "content": "Hi"}], model="whole")
    error = await refusal(real.client.generate(CHAT, model="whole"))
    assert error.field == "model" and "changes the vision tower" in error.message
    await real.client.load_weights(retrained.folder)
    await ask(real, retrained)
    await real.client.release_memory()
    await real.client.resume_memory()
    await ask(real, retrained)
    await real.add("d2")  # which reads the update from a peer, or from the folder
    await real.drain("d1")
    await ask(real, retrained)


async def test_sizes_and_bad_requests_over_http(real, tmp_path):
    oracle = save_tiny_qwen_vl(tmp_path, "qwen3_vl")
    await real.serve(tmp_path, "p1", "d1")

    async def prompt_tokens(*parts, **options):
        content = [
            {"type": "image_url", "image_url": url_of(each)} if "image" in each else each for each in parts
        ]
        answer = await real.http.chat.completions.create(
            model="tiny", messages=[user(*content)], max_tokens=1, extra_body={"mm_processor_kwargs": options}
        )
        return answer.usage.prompt_tokens

    photo, bounds = image(2, (150, 100)), {"min_pixels": 64, "max_pixels": 1000}
    assert await prompt_tokens(photo, **bounds) == len(oracle.inputs([user(photo)], **bounds)[0])
    answer = await real.client.generate([user(photo)], max_tokens=3, mm_processor_kwargs=bounds, **OPTIONS)
    oracle.check([user(photo)], answer, SCORED, **bounds)
    assert await prompt_tokens(photo, text(PAD)) == await prompt_tokens(photo) + len(PAD)
    assert len(await real.client.tokenize([user(photo)])) == await prompt_tokens(photo)
    for part, options, words in (
        ({"type": "video_url", "video_url": {"url": "a.mp4"}}, {}, "'video_url', which is not supported"),
        (image(0, (603, 3)), {}, r"content\[0\] is 603 by 3 pixels; the limit for its aspect ratio is 200"),
        (
            photo,
            {"min_pixels": 10**6},
            r"would take \d+ tokens with these mm_processor_kwargs; the limit is 160",
        ),
        (photo, {"fps": 2}, "mm_processor_kwargs has 'fps', which is not supported"),
        (photo, {"max_pixels": "many"}, "positive whole number as max_pixels"),
        (photo, {"min_pixels": 9, "max_pixels": 8}, "min_pixels above its max_pixels"),
    ):
        with pytest.raises(BadRequestError, match=words):
            await prompt_tokens(part, **options)


async def test_workers_without_a_tower_refuse_images_and_serve_text(real, tmp_path):
    oracle = save_tiny_qwen_vl(tmp_path, "qwen3_5")
    rewrite_weights(
        tmp_path, lambda tensors: {name: tensors[name] for name in tensors if "visual" not in name}
    )
    await real.serve(tmp_path, "p1", "d1")
    error = await refusal(real.client.generate(CHAT))
    assert error.field == "messages" and "has no vision tower" in error.message
    await ask(real, oracle, [{"role": "user", "content": "Hi"}])


@slow
async def test_ranks_in_processes(real, tmp_path):
    oracle = save_tiny_qwen_vl(tmp_path, "qwen3_vl")
    await real.serve(tmp_path, "d1", chunk_tokens=37, tp=2)
    await real.add("p1", tp=1, pp=2)
    await eventually(lambda: real.dispatcher.fleet.workers == 2)
    assert [(await ask(real, oracle)).cached_tokens for _ in range(2)] == [0, 192]
    assert real.workers["d1"].report().load.pages_received


QWEN3_IMAGES = {
    "size": {"longest_edge": 16777216, "shortest_edge": 65536},
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}
QWEN2_IMAGES = {"min_pixels": 3136, "max_pixels": 12845056}
PUBLISHED = {
    "Qwen2.5-VL-3B-Instruct": (QWEN2_IMAGES, "trl-qwen3_vl"),
    "Qwen--Qwen3-VL-8B-Instruct": (QWEN3_IMAGES, "trl-qwen3_vl"),
    "Qwen--Qwen3-VL-30B-A3B-Instruct": (QWEN3_IMAGES, "trl-qwen3_vl"),
    "Qwen3.5-0.8B": (QWEN3_IMAGES, "trl-qwen3_5_think"),
    "Qwen--Qwen3.5-27B": (QWEN3_IMAGES, "trl-qwen3_5_think"),
    "Qwen--Qwen3.5-35B-A3B": (QWEN3_IMAGES, "trl-qwen3_5_think"),
}


def save_published(test_data, folder, name):
    """The tower keeps its depth and the size of its heads."""
    if not (source := test_data / "configs" / name).is_dir():
        pytest.skip(f"the test data has no {name}")
    config, (images, template) = shrunk(source, folder), PUBLISHED[name]
    tower, language = config["vision_config"], config.get("text_config", config)
    tower |= {
        "hidden_size": tower["hidden_size"] // tower["num_heads"],
        "num_heads": 1,
        "intermediate_size": 60,
    }
    if "moe_intermediate_size" in language:  # a square one would not show whether it is transposed
        language["moe_intermediate_size"] = 96
    return save_from_config(
        folder, config, images, (test_data / f"chat-templates/{template}.jinja").read_text()
    )


@slow
@pytest.mark.parametrize("name", PUBLISHED)
async def test_a_published_config_gives_the_logprobs_of_transformers(real, test_data, tmp_path, name):
    oracle = save_published(test_data, tmp_path, name)
    oracle.model = type(oracle.model).from_pretrained(tmp_path, dtype=torch.float32)
    await real.serve(tmp_path, "p1", "d1", context_length=2048, max_running=4)
    chat = [user(image(0, (500, 330)), text("and"), image(1, (90, 700)), image(2, (20, 20)), text("Which?"))]
    cold, hit = await ask(real, oracle, chat), await ask(real, oracle, chat)
    assert not cold.cached_tokens and hit.cached_tokens > cold.prompt_tokens - 32


@pytest.mark.parametrize(("family", "template"), [("qwen3_vl", "qwen3_vl"), ("qwen3_5", "qwen3_5_think")])
async def test_every_api_shows_a_tools_screenshot_as_the_real_template_does(
    real, test_data, tmp_path, family, template
):
    model = save_tiny_qwen_vl(tmp_path, family).model
    (tmp_path / "chat_template.jinja").write_text(
        (test_data / f"chat-templates/trl-{template}.jinja").read_text()
    )
    await real.serve(tmp_path, "p1", "d1", chunk_tokens=256)
    photo, shot, schema = image(0, (59, 37)), image(1, (64, 40)), {"type": "object", "properties": {}}
    function = {"name": "look", "description": "Look.", "parameters": schema}
    call = {"id": "c", "type": "function", "function": {"name": "look", "arguments": {}}}
    tools = [{"type": "function", "function": function}]

    def chat(show):
        return [
            user(text("Find"), show(photo)),
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c", "content": [text("Shot"), show(shot)]},
        ]

    def shown(part):
        return {"type": "input_image", "image_url": url_of(part)}

    def block(part):
        source = {"type": "base64", "media_type": "image/png", "data": url_of(part).partition(",")[2]}
        return {"type": "image", "source": source}

    expected, _ = Oracle(tmp_path, model).inputs(chat(dict), tools, {"enable_thinking": False})
    messages = chat(lambda part: {"type": "image_url", "image_url": {"url": url_of(part)}})
    await real.http.chat.completions.create(
        model="tiny", messages=messages, tools=tools, max_tokens=1, reasoning_effort="none"
    )
    items = [
        user({"type": "input_text", "text": "Find"}, shown(photo)),
        {"type": "function_call", "call_id": "c", "name": "look", "arguments": json.dumps({})},
        {
            "type": "function_call_output",
            "call_id": "c",
            "output": [{"type": "input_text", "text": "Shot"}, shown(shot)],
        },
    ]
    await real.http.responses.create(
        model="tiny",
        input=items,
        tools=[{"type": "function", "strict": False, **function}],
        max_output_tokens=1,
        reasoning={"effort": "none"},
    )
    turns = [
        user(text("Find"), block(photo)),
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {}}]},
        user({"type": "tool_result", "tool_use_id": "c", "content": [text("Shot"), block(shot)]}),
    ]
    async with AsyncAnthropic(base_url=real.url, api_key="unused", max_retries=0) as client:
        tool = {"name": "look", "description": "Look.", "input_schema": schema}
        await client.messages.create(model="tiny", messages=turns, tools=[tool], max_tokens=1)
    added = [
        each for step in real.workers["p1"].model.steps for each in step.new_requests if each.extras.images
    ]
    assert [each.tokens for each in added] == [expected] * 3
    assert len({tuple(each.digest for each in request.extras.images) for request in added}) == 1
