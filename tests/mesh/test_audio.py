"""Qwen3-ASR through disaggregated workers, against transformers."""

import asyncio
import base64

import numpy as np
import openai
import pytest

from tests.mesh.features import picture
from tests.mesh.rig import eventually
from tests.mesh.test_images import OPTIONS, SCORED
from tests.mesh.test_requests import refusal
from tests.tiny_qwen_asr import RATE, save_tiny_qwen_asr, sound, wav

CLIP = sound(9.37)  # a window, and then a chunk and a part of one


def chat_of(clip):
    return [{"role": "user", "content": [{"type": "audio", "audio": wav(clip)}]}]


async def ask(real, oracle, clip, max_tokens=5, **options):
    answer = await real.client.generate(chat_of(clip), max_tokens=max_tokens, **OPTIONS | options)
    expected = oracle.logits(clip, answer.token_ids[:-1])[answer.prompt_tokens - 1 :].log_softmax(-1)
    got = [[each.logprob for each in position.chosen] for position in answer.logprobs]
    np.testing.assert_allclose(got, expected[:, SCORED], atol=2e-3)
    return answer


@pytest.mark.parametrize("first_layout", [False, True])
async def test_logprobs_match_cold_and_after_a_hit_and_a_failover(real, tmp_path, first_layout):
    oracle = save_tiny_qwen_asr(tmp_path, first_layout=first_layout)
    await real.serve(tmp_path, "p1", "d1", chunk_tokens=37)
    cold, hit = await ask(real, oracle, CLIP), await ask(real, oracle, CLIP)
    assert (cold.cached_tokens, hit.cached_tokens) == (0, 128) and real.workers[
        "d1"
    ].report().load.pages_received
    others = await asyncio.gather(*(ask(real, oracle, sound(seconds, 1)) for seconds in (0.1, 1, 9.37)))
    assert not any(each.cached_tokens for each in others)
    real.workers["d1"].model.delay = 0.05
    answering = asyncio.ensure_future(ask(real, oracle, CLIP, 30, cache_salt="new"))
    await eventually(
        lambda: any(each.num_output_tokens > 2 for each in real.workers["d1"].scheduler.admitted)
    )
    await real.kill("d1")
    await answering


async def test_a_chat_takes_audio_over_http_and_in_a_session(real, tmp_path):
    oracle, clip = save_tiny_qwen_asr(tmp_path), sound(1.5)
    await real.serve(tmp_path, "p1", "d1")
    expected, data = (
        await ask(real, oracle, clip, 1, allowed_token_ids=range(320)),
        base64.b64encode(wav(clip)).decode(),
    )
    for part in (
        {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}},
        {"type": "audio_url", "audio_url": {"url": f"data:audio/wav;base64,{data}"}},
    ):
        answer = await real.http.chat.completions.create(
            model="tiny",
            messages=[{"role": "user", "content": [part]}],
            max_tokens=1,
            temperature=0,
            logprobs=True,
        )
        assert answer.choices[0].logprobs.content[0].logprob == pytest.approx(
            expected.logprobs[0].token.logprob, abs=1e-3
        )
    session = await real.client.open_session()
    first = await real.client.generate(chat_of(CLIP), max_tokens=1, session_id=session)
    typed = [{"role": "user", "content": "<|audio_pad|>"}]
    second = await real.client.generate(typed, max_tokens=1, session_id=session)
    assert second.cached_tokens >= 128 and second.prompt_tokens > first.prompt_tokens + len("<|audio_pad|>")
    image = [{"role": "user", "content": [{"type": "image", "image": picture(0)}]}]
    assert (
        "is an image, and this model takes only text and clips"
        in (await refusal(real.client.generate(image))).message
    )


async def test_transcriptions_are_those_of_transformers(real, tmp_path, monkeypatch):
    monkeypatch.setattr("kvbaton.tokenizer.api.openai.transcriptions.SEGMENT_SECONDS", 1)
    oracle = save_tiny_qwen_asr(tmp_path)
    oracle.model.lm_head.weight.data[:3] = oracle.model.lm_head.weight.data[97:] = (
        0  # so that it writes ASCII
    )
    oracle.model.save_pretrained(tmp_path)
    await real.serve(tmp_path, "p1", "d1")
    create, hints = real.http.audio.transcriptions.create, {"language": "de", "prompt": "Zürich"}
    parts = [np.concatenate([sound(0.8), np.zeros(RATE // 10, np.float32)]), sound(0.7, 1)]
    parts[1][: RATE // 10] = 0
    texts = [oracle.transcribe(each, 32 + len(each) * 20 // RATE, **hints) for each in parts]
    whole = {"model": "tiny", "file": ("a.wav", wav(np.concatenate(parts)))} | hints
    answer = await create(**whole)
    assert answer.text == " ".join(texts) and texts[0] != texts[1]
    assert answer.usage.input_tokens == sum(
        oracle.inputs(each, **hints)["input_ids"].numel() for each in parts
    )
    *deltas, done = [each async for each in await create(**whole, stream=True)]
    assert "".join(each.delta for each in deltas) == done.text == answer.text
    assert await create(**whole, response_format="text") == answer.text + "\n"
    verbose = await create(**whole, response_format="verbose_json")
    assert (verbose.language, verbose.duration, verbose.text) == ("german", 1.6, answer.text)
    assert (await create(model="tiny", file=wav(parts[1]))).text == oracle.transcribe(parts[1], 46)


async def test_bad_transcriptions_name_their_field(real, tmp_path):
    save_tiny_qwen_asr(tmp_path)
    await real.serve(tmp_path, "u1", api_server={"max_audio_seconds": 2})
    good = {"model": "tiny", "file": wav(sound(0.2))}
    for change, field, words in (
        ({"file": b"no sound"}, "file", "is not a WAV, MP3"),
        ({"file": wav(sound(3))}, "file", "longer than the limit of 2 s"),
        ({"language": "xx"}, "language", "supported: ar, "),
        ({"response_format": "srt"}, "response_format", "json, text or verbose_json"),
        ({"timestamp_granularities": ["word"]}, "timestamp_granularities", "not supported"),
        ({"temperature": "hot"}, "temperature", "must be a number"),
        ({"temperature": -1}, "temperature", "must be"),
        ({"prompt": "x" * 3000}, "prompt", "tokens"),
    ):
        with pytest.raises(openai.BadRequestError, match=words) as caught:
            await real.http.audio.transcriptions.create(**good | change)
        assert caught.value.param == field
    with pytest.raises(openai.BadRequestError, match="must be multipart/form-data"):
        await real.http.post("/audio/transcriptions", body={"file": ""}, cast_to=object)
    assert (await real.http.audio.transcriptions.create(**good)).usage.output_tokens
