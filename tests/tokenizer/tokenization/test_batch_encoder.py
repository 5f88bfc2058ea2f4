import asyncio
import threading

from kvbaton.errors import RequestError
from kvbaton.tokenizer.protocol.request import Chat, Options, Request
from kvbaton.tokenizer.tokenization.batch_encoder import BatchEncoder
from tests.tokenizer.scripted import ids, smol


class Watched:
    """The real vocabulary, noting its batches and holding long texts until told."""

    def __init__(self):
        self.batches = []
        self.go_on = threading.Event()

    def encode(self, texts, **options):
        assert threading.current_thread() is not threading.main_thread()
        self.batches.append(len(texts))
        if len(texts[0]) > 10**5:
            self.go_on.wait(10)
        return smol().vocabulary.encode(texts, **options)


def encode(encoder, prompt):
    async def tokens(request):
        return [each async for each in encoder.encode([request], [encoder.measure(request)], 10**6)]

    return asyncio.create_task(tokens(Request(prompt, Options())))


async def test_concurrent_prompts_share_a_batch():
    vocabulary = Watched()
    encoder = BatchEncoder(vocabulary, smol().template, 8192)
    texts = [f"prompt {number}" for number in range(50)]
    assert await asyncio.gather(*(encode(encoder, text) for text in texts)) == [[ids(text)] for text in texts]
    assert vocabulary.batches == [50]


async def test_a_bad_huge_or_cancelled_prompt_costs_the_others_nothing():
    vocabulary = Watched()
    encoder = BatchEncoder(vocabulary, smol().template, 8192)
    prompts = ["word " * 30_000, Chat([{"role": "robot", "content": ""}]), "cancelled", "fine"]
    huge, bad, cancelled, fine = (encode(encoder, prompt) for prompt in prompts)
    await asyncio.sleep(0)
    cancelled.cancel()
    assert await fine == [ids("fine")]
    assert isinstance(bad.exception(), RequestError) and not huge.done()
    vocabulary.go_on.set()
    assert len((await huge)[0]) == 30_001
