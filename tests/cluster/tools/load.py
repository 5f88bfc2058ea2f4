"""Keeps as many streams open as /tmp/streams says, and logs each one's outcome. It never tries a request again.

Half go by gRPC on one channel and half by HTTP on kept connections, as long-lived clients would.
"""

import asyncio
import itertools
import json
import os
import secrets
import sys
import time
from pathlib import Path

import aiohttp

from kvbaton.client import AsyncClient

HOST, KEY = sys.argv[1], os.environ["KVBATON_API_KEY"]
PROMPTS, TOKENS = json.loads(sys.argv[2]), int(sys.argv[3])
WANTED, RUNNING, LOG = Path("/tmp/streams"), Path("/tmp/running"), Path("/tmp/log")
prompt_indices = itertools.cycle(range(len(PROMPTS)))


async def by_grpc(client, prompt, options):
    return [token async for delta in client.stream(prompt, **options) for token in delta.token_ids]


async def by_http(session, prompt, options):
    tokens, body = [], {"prompt": prompt, "stream": True, "return_token_ids": True} | options
    async with session.post(f"http://{HOST}:8000/v1/completions", json=body) as response:
        if response.status != 200:
            raise RuntimeError(await response.text())
        async for line in response.content:
            if line.startswith(b"data: {"):
                if "error" in (event := json.loads(line[6:])):
                    raise RuntimeError(event["error"])
                tokens += event["choices"][0].get("token_ids", [])
    return tokens


async def stream(send, connection):
    outcome = {"prompt": next(prompt_indices), "api": send.__name__, "began": time.time()}
    options = {"max_tokens": TOKENS, "temperature": 0, "ignore_eos": True, "cache_salt": secrets.token_hex()}
    try:
        outcome["tokens"] = await asyncio.wait_for(send(connection, PROMPTS[outcome["prompt"]], options), 300)
    except Exception as error:
        outcome["error"] = repr(error)
        await asyncio.sleep(0.5)
    with LOG.open("a") as log:
        print(json.dumps(outcome | {"ended": time.time()}), file=log)


async def main():
    running = set()
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {KEY}"}) as session:
        apis = itertools.cycle([(by_grpc, AsyncClient(f"{HOST}:50051", api_key=KEY)), (by_http, session)])
        WANTED.write_text("0")
        while True:
            running = {task for task in running if not task.done()}
            for _ in range(int(WANTED.read_text() or 0) - len(running)):
                running.add(asyncio.create_task(stream(*next(apis))))
            RUNNING.write_text(str(len(running)))
            await asyncio.sleep(0.1)


asyncio.run(main())
