"""The manual's examples for the servers that it starts with no flag."""

import asyncio

import pytest

from tests.e2e.examples import STAND_INS, run
from tests.e2e.test_docs import SERVERS, WITH_FLAGS


@pytest.mark.parametrize("name", [name for name in SERVERS if name not in WITH_FLAGS])
async def test_the_examples_run(real, checkpoints, tmp_path, name):
    model, workers = (checkpoints / STAND_INS[name], ["p1", "d1"]) if name in STAND_INS else (name, ["u1"])
    await real.serve(model, *workers, api_server={"served_model_name": name}, chunk_tokens=512)
    _, examples = SERVERS[name]
    assert examples
    await asyncio.to_thread(run, examples, real, tmp_path)
