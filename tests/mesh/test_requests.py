"""The options of a request through disaggregated workers, against transformers, and what is refused."""

import asyncio
import base64
import io
import json
import re
import shutil

import jsonschema
import numpy as np
import openai
import pytest
import torch
from grpc import StatusCode
from PIL import Image

from kvbaton.client import RequestError
from testing.oracle import greedy, load
from tests.mesh.features import LESS_WHITESPACE, SCHEMA, TOOLS, picture
from tests.mesh.rig import eventually

PROMPT = list(range(10, 160))
GREEDY = {"temperature": 0, "ignore_eos": True}
CHAT = [{"role": "user", "content": "Paint it."}]


@pytest.fixture
async def mesh(real, checkpoints):
    return await real.serve(checkpoints / "text", "p1", "d1", api_server={"hidden_states": True})


async def refusal(call):
    with pytest.raises(RequestError) as caught:
        await call
    return caught.value


async def test_samples_compute_the_prompt_once_and_each_has_its_seed(real, checkpoints):
    await real.serve(checkpoints / "text", "p1", "p2", "d1", "d2")
    options = {"max_tokens": 8, "temperature": 1, "ignore_eos": True}
    first = await real.client.generate(PROMPT, n=6, seed=40, **options)
    samples = [first, *first.more_samples]
    tail = len(PROMPT) % 16
    assert sum(real.workers[name].model.computed_tokens for name in ("p1", "p2")) == len(PROMPT) + 5 * tail
    assert sum(each.report().load.pages_received for each in real.workers.values()) <= 2 * 10 + 4
    assert [(each.sample, each.seed) for each in samples] == [(at, 40 + at) for at in range(6)]
    for each in samples:
        assert each.token_ids == (await real.client.generate(PROMPT, seed=each.seed, **options)).token_ids
    answer = await real.http.completions.create(
        model="tiny", prompt=[PROMPT, [5]], n=2, max_tokens=3, extra_body=GREEDY
    )
    assert [choice.index for choice in answer.choices] == [0, 1, 2, 3]
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(PROMPT) + 1, 12)
    assert answer.weight_version == "0"


async def test_an_abort_ends_every_sample(mesh):
    mesh.workers["d1"].model.delay, reasons = 0.01, {}
    async for chunk in mesh.client.stream(PROMPT, n=3, request_id="all", **GREEDY):
        await mesh.client.abort("all")
        reasons[chunk.sample] = chunk.finish_reason
    assert reasons == dict.fromkeys(range(3), "abort")


@pytest.mark.parametrize(("start", "max_tokens"), [(0, 4), (-1, 4), (100, 0)])
async def test_hidden_states_equal_transformers(mesh, checkpoints, start, max_tokens):
    answer = await mesh.client.generate(PROMPT, hidden_states_from=start, max_tokens=max_tokens, **GREEDY)
    with torch.no_grad():
        tokens = torch.tensor([PROMPT + answer.token_ids[:-1]])
        expected = load(str(checkpoints / "text")).model(tokens).last_hidden_state[0, start % len(PROMPT) :]
    np.testing.assert_allclose([each.values for each in answer.hidden_states], expected, atol=1e-4)
    more = GREEDY | {"hidden_states_from": start}
    other = await mesh.http.completions.create(
        model="tiny", prompt=PROMPT, max_tokens=max_tokens, extra_body=more
    )
    np.testing.assert_allclose(other.choices[0].hidden_states, expected, atol=1e-4)


async def test_embeddings_stand_for_their_tokens_and_are_told_apart_in_the_cache(mesh, checkpoints):
    table = load(str(checkpoints / "text")).get_input_embeddings().weight.detach()
    changed = [*PROMPT[:70], 5, *PROMPT[71:]]
    for prompt, cached in ((PROMPT, 0), (changed, 64), (PROMPT, 144)):
        answer = await mesh.client.generate(table[prompt], max_tokens=8, **GREEDY)
        assert (list(answer.token_ids), answer.cached_tokens) == (
            greedy(str(checkpoints / "text"), prompt, 8),
            cached,
        )
    assert (await mesh.client.generate([0] * len(PROMPT), max_tokens=1)).cached_tokens == 0
    more = GREEDY | {
        "prompt_embeddings": base64.b64encode(table[PROMPT].numpy()).decode(),
        "return_token_ids": True,
    }
    other = await mesh.http.completions.create(model="tiny", prompt=None, max_tokens=8, extra_body=more)
    assert other.choices[0].token_ids == list(answer.token_ids)


async def test_a_bias_and_a_processor_bind_from_the_first_token(mesh):
    forced = await mesh.http.completions.create(
        model="tiny", prompt="a", max_tokens=5, logit_bias={"77": 100}, extra_body={"return_token_ids": True}
    )
    assert forced.choices[0].token_ids == [77] * 5
    options = {"logit_processor": "no_echo", "logit_processor_params": {"window": 300}}
    answer = await mesh.client.generate(PROMPT, max_tokens=100, **GREEDY, **options)
    assert len({*PROMPT, *answer.token_ids}) == len(PROMPT) + 100


async def test_grammars_hold_and_end_the_answer(mesh):
    form = {"type": "json_schema", "json_schema": {"name": "words", "schema": SCHEMA}}
    bias = LESS_WHITESPACE | {(await mesh.client.tokenize("]"))[0]: 20}
    nudge = {"logit_bias": bias, "model": "tiny", "messages": CHAT}
    create = mesh.http.chat.completions.create  # a random model would never end a thought
    (choice,) = (await create(response_format=form, reasoning_effort="none", **nudge)).choices
    jsonschema.validate(json.loads(choice.message.content), SCHEMA)
    assert choice.finish_reason == "stop"
    answer = await mesh.client.generate("a", regex="(yes|no)é[0-9]{3}", n=4, temperature=2)
    assert all(re.fullmatch("(yes|no)é[0-9]{3}", each.text) for each in (answer, *answer.more_samples))


async def test_a_tool_call_is_the_same_streamed_and_whole_and_can_be_answered(mesh):
    options = {
        "model": "tiny",
        "tools": TOOLS,
        "seed": 1,
        "tool_choice": {"type": "function", "function": {"name": "paint"}},
    }
    options["logit_bias"] = LESS_WHITESPACE | {(await mesh.client.tokenize("]"))[0]: 20}
    (choice,) = (await mesh.http.chat.completions.create(messages=CHAT, **options)).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "paint")
    jsonschema.validate(json.loads(call.function.arguments), SCHEMA)
    chunks = [
        each async for each in await mesh.http.chat.completions.create(messages=CHAT, stream=True, **options)
    ]
    parts = [part for chunk in chunks for part in chunk.choices[0].delta.tool_calls or ()]
    assert "".join(part.function.arguments for part in parts) == call.function.arguments
    assert [bool(part.id) for part in parts] == [True] + [False] * (len(parts) - 1)

    history = [
        *CHAT,
        choice.message.model_dump(),
        {"role": "tool", "tool_call_id": call.id, "content": "done"},
    ]
    more = {"return_token_ids": True}
    after = await mesh.http.chat.completions.create(
        model="tiny", messages=history, tools=TOOLS, max_tokens=1, extra_body=more
    )
    prompt = after.choices[0].prompt_token_ids
    assert f'"arguments": {json.dumps(json.loads(call.function.arguments))}' in await mesh.client.detokenize(
        prompt
    )
    history[1] = choice.message.model_dump(exclude_none=True)
    assert await mesh.client.tokenize(history, tools=TOOLS) == prompt


async def test_a_session_continues_from_cached_pages_after_every_service_has_restarted(mesh, checkpoints):
    options = GREEDY | {"max_tokens": 8, "session_id": await mesh.client.open_session()}
    first = await mesh.client.generate(PROMPT, **options)
    second = await mesh.client.generate([7, 8], **options)
    history = [*PROMPT, *first.token_ids, 7, 8]
    assert (list(second.token_ids), second.cached_tokens) == (
        greedy(str(checkpoints / "text"), history, 8),
        144,
    )
    for name in ("kvstore0", "scheduler0", "p1", "d1"):
        await mesh.kill(name)
    await mesh.restart("kvstore0")
    await mesh.restart("scheduler0")
    await mesh.add("u1")
    client = (await mesh.add_api_server()).client
    third = await client.generate([9], **options)
    assert list(third.token_ids) == greedy(str(checkpoints / "text"), [*history, *second.token_ids, 9], 8)
    branch = await client.generate([7, 8], parent_turn=first.turn_id, **options)
    assert branch.token_ids == second.token_ids
    await client.close_session(options["session_id"])
    assert (await refusal(client.generate([9], **options))).field == "session_id"


async def test_replacing_a_turn_aborts_what_runs_below_it_unless_the_request_is_bad(mesh):
    session = {"session_id": await mesh.client.open_session()}
    first = await mesh.client.generate(CHAT, max_tokens=3, **session)
    mesh.workers["d1"].model.delay = 0.02
    below = mesh.client.stream(CHAT, **GREEDY, **session)
    assert (await anext(below)).prompt_tokens > 2 * len(CHAT[0]["content"]) + first.completion_tokens
    other = (await mesh.add_api_server()).client
    assert (
        await refusal(other.generate(CHAT, max_tokens=9999, replace_turn=first.turn_id, **session))
    ).field == "max_tokens"
    assert await refusal(other.generate(CHAT, logit_processor="typo", replace_turn=first.turn_id, **session))
    again = await other.generate(CHAT, max_tokens=3, replace_turn=first.turn_id, **session)
    assert again.prompt_tokens == first.prompt_tokens
    assert [chunk async for chunk in below][-1].finish_reason == "abort"


async def test_a_server_without_a_tokenizer_takes_and_gives_ids(real, checkpoints, tmp_path):
    shutil.copytree(checkpoints / "text", tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    await real.serve(tmp_path / "bare", "p1", "d1", api_server={"skip_tokenizer": True})
    answer = await real.http.completions.create(
        model="tiny", prompt=PROMPT, max_tokens=5, logprobs=0, extra_body=GREEDY
    )
    expected = greedy(str(checkpoints / "text"), PROMPT, 5)
    assert (answer.choices[0].token_ids, answer.choices[0].text) == (expected, "")
    assert answer.choices[0].logprobs.tokens == [f"token_id:{token}" for token in expected]
    calls = [
        real.client.generate("a"),
        real.client.generate([5], stop="a"),
        real.client.generate([5], regex=""),
    ]
    for call in (*calls, real.client.tokenize(CHAT), real.client.detokenize([5])):
        assert "--skip-tokenizer" in (await refusal(call)).message


async def test_images_are_part_of_the_cache_key(real, checkpoints):
    await real.serve(checkpoints / "vision", "p1", "d1")

    async def ask(seed):
        url = "data:image/png;base64," + base64.b64encode(picture(seed)).decode()
        content = [{"type": "text", "text": "x" * 40}, {"type": "image_url", "image_url": {"url": url}}]
        answer = await real.http.chat.completions.create(
            model="tiny",
            messages=[{"role": "user", "content": content}],
            max_tokens=1,
            temperature=0,
            logprobs=True,
        )
        return answer.choices[0].logprobs.content[0].logprob, answer.usage.prompt_tokens_details.cached_tokens

    first, other, again = await ask(1), await ask(2), await ask(1)
    assert abs(first[0] - other[0]) > 1e-3 > abs(first[0] - again[0])
    assert first[1] == 0 < other[1] < again[1]


async def test_a_gif_reads_as_the_same_png_and_low_detail_takes_fewer_tokens(real, checkpoints):
    await real.serve(checkpoints / "vision", "p1", "d1")

    async def ask(kind, detail):
        Image.open(io.BytesIO(picture(1))).quantize().save(file := io.BytesIO(), kind)
        url = "data:;base64," + base64.b64encode(file.getvalue()).decode()
        answer = await real.http.chat.completions.create(
            model="tiny",
            messages=[
                {
                    "role": "user",
                    "content": [{"type": "image_url", "image_url": {"url": url, "detail": detail}}],
                }
            ],
            max_tokens=4,
            temperature=0,
            logprobs=True,
            extra_body={"ignore_eos": True, "cache_salt": kind},
        )
        return [each.logprob for each in answer.choices[0].logprobs.content], answer.usage.prompt_tokens

    (png, tokens), (gif, _) = await ask("PNG", "high"), await ask("GIF", "high")
    assert gif == pytest.approx(png, abs=1e-5) and (await ask("GIF", "low"))[1] < tokens
    assert real.workers["d1"].report().load.pages_received


async def test_a_background_response_is_read_through_another_api_server(mesh):
    ask = {"model": "tiny", "input": CHAT, "max_output_tokens": 40, "extra_body": GREEDY}
    other = (await mesh.add_api_server()).http.responses
    async with await mesh.http.responses.create(**ask, background=True, stream=True) as stream:
        started = (await anext(stream)).response
    *_, last = [event async for event in await other.retrieve(started.id, stream=True)]
    assert last.response.usage.output_tokens == 40 and mesh.workers["d1"].report().load.pages_received
    assert last.response.output_text == (await other.create(**ask)).output_text != ""


BAD = [
    ("a", {"json_schema": "{"}, "json_schema"),
    ("a", {"json_schema": {"type": "thing"}}, "json_schema"),
    ("a", {"regex": "("}, "regex"),
    ("a", {"ebnf": "root ::= missing"}, "ebnf"),
    ("a", {"structural_tag": {"structures": []}}, "structural_tag"),
    ("a", {"model": "no-such-adapter"}, "model"),
    ("a", {"session_id": "mine"}, "session_id"),
    ("a", {"session_id": "0" * 32}, "session_id"),
    ("a", {"n": 0}, "n"),
    ("a", {"logit_bias": {320: 1}}, "logit_bias"),
    ("a", {"logit_bias": {5: float("nan")}}, "logit_bias"),
    ("a", {"logit_processor": "os.system"}, "logit_processor"),
    ("a", {"logit_processor": "no_echo", "logit_processor_params": {"width": 1}}, "logit_processor_params"),
    ("a", {"logit_processor": "explode", "logit_processor_params": {"after": 0}}, "logit_processor"),
    ("a", {"logit_processor": "explode", "logit_processor_params": {"after": 2}} | GREEDY, "logit_processor"),
    ("a", {"hidden_states_from": 1}, "hidden_states_from"),
    ([[0.5] * 63], {}, "prompt_embeddings"),
    ([[float("inf")] * 64], {}, "prompt_embeddings"),
    (CHAT, {"tools": TOOLS, "tool_name": "erase"}, "tool_name"),
    ([{"role": "user", "content": [{"type": "image", "image": picture(1)}]}], {}, "messages[0].content[0]"),
]


async def test_each_bad_value_is_named_while_another_stream_goes_on(mesh, checkpoints):
    mesh.workers["d1"].model.delay = 0.05
    bystander = asyncio.ensure_future(mesh.client.generate(PROMPT, max_tokens=400, **GREEDY))
    for prompt, options, field in BAD:
        error = await refusal(mesh.client.generate(prompt, **options))
        assert error.code in (StatusCode.INVALID_ARGUMENT, StatusCode.NOT_FOUND), error.message
        assert error.field == field and error.message.startswith(field), error.message
    audio = [
        {"role": "user", "content": [{"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}]}
    ]
    with pytest.raises(openai.BadRequestError, match="is audio, and this model takes only text"):
        await mesh.http.chat.completions.create(model="tiny", messages=audio)
    assert "--pooling" in (await refusal(mesh.client.embed("a"))).message
    assert not bystander.done()
    mesh.workers["d1"].model.delay = 0
    assert list((await bystander).token_ids) == greedy(str(checkpoints / "text"), PROMPT, 400)
    await eventually(lambda: all(each.scheduler.idle for each in mesh.workers.values()))
