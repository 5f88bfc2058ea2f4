import asyncio

import grpc

from kvbaton.v1.inference_pb2 import GenerateRequest
from kvbaton.v1.inference_pb2_grpc import InferenceStub
from tests.tokenizer.scripted import END, ids, serving


async def test_an_old_grpc_connection_is_given_up_and_its_stream_goes_on():
    async with (
        serving(connection_age=1) as api_server,
        grpc.aio.insecure_channel(api_server.address) as channel,
    ):
        api_server.engine.script = ids("one")
        call = InferenceStub(channel).GenerateStream(GenerateRequest(text="Hi"))
        assert (await call.read()).text == "one"
        await asyncio.wait_for(channel.wait_for_state_change(grpc.ChannelConnectivity.READY), 10)
        await asyncio.sleep(2)
        (await api_server.engine.stream()).feed([END])
        assert (await call.read()).finish_reason == "stop"


async def closes(api_server):
    async with api_server.http.get("/health") as response:
        await response.read()
        return response.headers.get("Connection") == "close"


async def test_an_old_http_connection_ends_with_its_next_answer():
    async with serving(connection_age=1) as api_server:
        assert not await closes(api_server)
        await asyncio.sleep(1.1)
        assert [await closes(api_server), await closes(api_server)] == [True, False]


async def test_a_draining_tokenizer_keeps_no_http_connection(api_server):
    assert not await closes(api_server)
    await api_server.server.drain()
    assert await closes(api_server)


async def test_the_request_after_a_stream_does_not_come_on_its_connection():
    async with serving(connection_age=60) as api_server:
        api_server.engine.script = [*ids("one"), END]
        async with api_server.http.post("/v1/completions", json={"prompt": "Hi", "stream": True}) as response:
            assert "[DONE]" in await response.text()
            assert response.headers.get("Connection") == "close"
