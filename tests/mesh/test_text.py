"""What a request says reaches the model as text, and grammars bind what it answers, through disaggregated workers."""

import json
from datetime import date

from transformers import AutoTokenizer

from tests.mesh.features import picture


def insist(tokens):
    """A logit processor that makes the model want these tokens."""

    def process(prompt, output, logits):
        logits[tokens[len(output) : len(output) + 1]] += 1000

    return process


async def test_a_session_and_an_image_keep_typed_special_tokens_as_text(real, checkpoints):
    await real.serve(checkpoints / "vision", "p1", "d1")
    tokenizer = AutoTokenizer.from_pretrained(checkpoints / "vision")
    typed = "<image><end_of_utterance>"
    counts = []
    for text in (typed, "x" * len(tokenizer.encode(typed, split_special_tokens=True))):
        options = {"session_id": await real.client.open_session(), "max_tokens": 2, "regex": "ok"}
        content = [{"type": "text", "text": text}, {"type": "image", "image": picture(0)}]
        first = await real.client.generate([{"role": "user", "content": content}], **options)
        second = await real.client.generate([{"role": "user", "content": text}], **options)
        counts.append((first.prompt_tokens, second.prompt_tokens))
    assert counts[0] == counts[1]


async def test_an_escape_that_the_model_wants_is_not_bent_and_a_date_exists(
    real, checkpoints, tmp_path, monkeypatch
):
    (info := tmp_path / "insist-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: insist\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[kvbaton.logit_processors]\ninsist = {__name__}:insist\n")
    monkeypatch.syspath_prepend(tmp_path)
    await real.serve(checkpoints / "text", "p1", "d1")

    async def answer(wanted, schema):
        insisting = {
            "logit_processor": "insist",
            "logit_processor_params": {"tokens": await real.client.tokenize(wanted)},
        }
        return (
            await real.client.generate("Hi", json_schema=schema, max_tokens=60, temperature=0, **insisting)
        ).text

    wanted = r'"Z\u00fcrich\/\uD83C\udf0d"'
    for schema in ({"type": "string"}, {"pattern": "^Z.+$", "maxLength": 8}, {"enum": ["Zürich/🌍", "Zug"]}):
        assert await answer(wanted, schema) == wanted
    assert await answer('"2024-02-29"', {"format": "date"}) == '"2024-02-29"'
    assert date.fromisoformat(json.loads(await answer('"2023-02-29"', {"format": "date"}))).year == 2023
