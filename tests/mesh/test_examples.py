"""The manual's examples for the servers that it starts with no flag, or only --hidden-states."""

import asyncio

import pytest

from tests.e2e.examples import STAND_INS, install_processors, run
from tests.e2e.test_docs import AS_PROCESSES, SERVERS


@pytest.mark.parametrize("name", [name for name in SERVERS if name not in AS_PROCESSES])
async def test_the_examples_run(real, checkpoints, tmp_path, monkeypatch, name):
    model, workers = (checkpoints / STAND_INS[name], ["p1", "d1"]) if name in STAND_INS else (name, ["u1"])
    flags, examples = SERVERS[name]
    assert examples and flags in ([], ["--hidden-states"])
    install_processors(examples, tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    api_server = {"served_model_name": name, "hidden_states": bool(flags)}
    await real.serve(model, *workers, api_server=api_server, chunk_tokens=512)
    await asyncio.to_thread(run, examples, real, tmp_path)
