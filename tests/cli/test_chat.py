import argparse
import asyncio
import io

import pytest
from grpc import StatusCode

from kvbaton.cli import chat
from kvbaton.errors import RequestError, StartupError
from tests.tokenizer.scripted import ANSWER, END, ids, oracle, serving


async def run(api_server, *words):
    parser = argparse.ArgumentParser()
    chat.add_arguments(parser)
    return await asyncio.to_thread(chat.run, parser.parse_args(["--address", api_server.address, *words]))


def prompt(*turns):
    messages = [{"role": role, "content": content} for role, content in turns]
    return oracle().apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


async def test_one_prompt_is_answered(capsys):
    async with serving() as api_server:
        assert await run(api_server, "--temperature", "0", "--seed", "4", "Say", "h\udcffi") == 0
    assert capsys.readouterr().out == ANSWER + "\n"
    engine_request = api_server.engine.request
    assert (engine_request.prompt, engine_request.sampling.temperature, engine_request.seed) == (
        prompt(("user", "Say h\ufffdi")),
        0,
        4,
    )


async def test_the_history_is_kept_until_it_is_cleared(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("one\r\n\ntwo\n/clear\nthree\n/exit\nfour\n"))
    async with serving() as api_server:
        assert await run(api_server, "--system", "Be brief") == 0
    system = ("system", "Be brief")
    assert [stream.request.prompt for stream in api_server.engine.streams] == [
        prompt(system, ("user", "one")),
        prompt(system, ("user", "one"), ("assistant", ANSWER), ("user", "two")),
        prompt(system, ("user", "three")),
    ]


async def test_at_a_terminal_a_failed_turn_is_forgotten(monkeypatch, capsys):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr("sys.stdin", Terminal("word " * 5000 + "\nshort\n"))
    async with serving() as api_server:
        api_server.engine.script = [*ids("Yes"), END]
        assert await run(api_server) == 0
    assert "the limit is 4096" in capsys.readouterr().err
    assert api_server.engine.request.prompt == prompt(("user", "short"))


async def test_a_failure_is_one_line():
    async with serving() as api_server:
        api_server.engine.script = [RequestError(StatusCode.UNAVAILABLE, "no worker is left")]
        with pytest.raises(StartupError, match="no worker is left"):
            await run(api_server, "Hi")
