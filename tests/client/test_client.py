import asyncio
import inspect
import subprocess
import sys

import numpy
import pytest
from grpc import StatusCode

from kvbaton import client as module
from kvbaton.client import AsyncClient, Client, GenerateRequest, RequestError, request
from kvbaton.v1.inference_pb2 import TokenizeRequest
from tests.tokenizer.scripted import ANSWER, CHAT, MODEL, ids, serving, until


def test_it_imports_without_the_heavy_packages():
    program = "import sys, kvbaton.client; assert not {'torch', 'transformers', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_options_are_the_fields_of_the_protos():
    for options, message in ((module.Options, GenerateRequest), (module.PromptOptions, TokenizeRequest)):
        fields = set(message.DESCRIPTOR.fields_by_name) - {
            "text",
            "messages",
            "token_ids",
            "prompt_embeddings",
            "resume",
        }
        assert set(options.__annotations__) == fields


def test_both_clients_take_the_same_calls():
    def calls(kind):
        public = {name: each for name, each in vars(kind).items() if not name.startswith("_")}
        return {name: inspect.signature(each).parameters for name, each in public.items()}

    assert calls(Client) == calls(AsyncClient)


def test_requests_take_prompts_and_stops_as_people_have_them():
    assert request(numpy.array([3, 4])).token_ids == [3, 4]
    assert request("a", stop="END", max_tokens=None) == GenerateRequest(text="a", stop=["END"])


async def test_the_blocking_client():
    def use(client):
        assert client.generate(CHAT).text == "".join(chunk.text for chunk in client.stream("Hi")) == ANSWER
        batch = [request("a", max_tokens=1), request("b", max_tokens=2)]
        assert [answer.completion_tokens for answer in client.generate_batch(batch)] == [1, 2]
        assert {chunk.index for chunk in client.stream_batch(batch)} == {0, 1}
        assert client.detokenize(client.tokenize(ANSWER)) == ANSWER
        assert (client.model_info().model, client.abort("none")) == (MODEL, False)
        assert (client.status().queued, client.flush_cache().pages) == (7, 3)
        client.drain("decode-0")
        with pytest.raises(RequestError) as caught:
            next(client.stream("Hi", top_p=2))
        assert (caught.value.code, caught.value.field) == (StatusCode.INVALID_ARGUMENT, "top_p")
        api_server.engine.script = ids("one")
        for _ in client.stream("Hi"):
            break

    async with serving() as api_server:
        with Client(api_server.address) as client:
            await asyncio.to_thread(use, client)
            await until(lambda: api_server.engine.streams[-1].closed)
        assert api_server.admin.drained == "decode-0"
