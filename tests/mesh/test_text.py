"""What a request says reaches the model as text, and grammars bind what it answers, through the split."""

from transformers import AutoTokenizer

from tests.mesh.features import picture


async def test_a_session_and_an_image_keep_typed_special_tokens_as_text(real, shelf):
    await real.serve(shelf / "vision", "p1", "d1")
    tokenizer = AutoTokenizer.from_pretrained(shelf / "vision")
    typed = "<image><end_of_utterance>"
    counts = []
    for text in (typed, "x" * len(tokenizer.encode(typed, split_special_tokens=True))):
        options = {"session_id": await real.client.open_session(), "max_tokens": 2, "regex": "ok"}
        content = [{"type": "text", "text": text}, {"type": "image", "image": picture(0)}]
        first = await real.client.generate([{"role": "user", "content": content}], **options)
        second = await real.client.generate([{"role": "user", "content": text}], **options)
        counts.append((first.prompt_tokens, second.prompt_tokens))
    assert counts[0] == counts[1]
