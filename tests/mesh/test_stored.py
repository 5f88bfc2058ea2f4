"""Records and a dump that `kvbaton serve` of commit e3cebe2 wrote. Never write these files again."""

import asyncio
import json
import shutil
import subprocess
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.served import KVBATON
from kvbaton.catalog import Catalog
from kvbaton.checkpoint import open_checkpoint
from kvbaton.dump import read_dump
from kvbaton.settings import ModelSettings
from tests.tokenizer.test_sessions import store

STORED = Path(__file__).parents[1] / "stored" / "format-1"
CHAT_SESSION, FIRST_TURN = "2c3caaedb357a5fee323df1351c184e2", "3746c76b04d1260e493e1c91"
TOKEN_SESSION, TOKENS = "c0f64e0abc37f66fb3e5b235a42a5731", [100, 101, 315, 281, 4]
HISTORY = [("user", "Grüße"), ("assistant", "Hello"), ("user", "More"), ("assistant", "Bye")]


async def test_the_catalog_is_found_by_its_model(tmp_path):
    model = open_checkpoint(ModelSettings(model=str(STORED / "model")), weights=False)
    async with store(shutil.copy(STORED / "records.sqlite", tmp_path)) as records:
        contents = await Catalog(records, model.identity()).refresh()
    assert contents.paused and contents.adapters["a"].state == "ready"
    assert [weights.version for weights in contents.weights.values()] == ["step-1"]


async def test_sessions_go_on_and_the_dump_is_replayed(real, shelf, tmp_path):
    # The stored catalog is set aside, since its adapter's files are gone.
    places = {
        "records": shutil.copy(STORED / "records.sqlite", tmp_path),
        "catalog_records": f"{tmp_path}/new",
    }
    model = shutil.copytree(STORED / "model", tmp_path / "model")
    shutil.copy(shelf / "text" / "model.safetensors", model)
    await real.serve(model, "p1", "d1", store=places)
    oracle, turn = AutoTokenizer.from_pretrained(STORED / "model"), [{"role": "user", "content": "Again"}]
    scored = {"max_tokens": 1, "logprobs": 0, "prompt_logprobs_from": 0}

    async def prompt_of(prompt, **options):
        answer = await real.client.generate(prompt, **scored, **options)
        return [position.token.token_id for position in answer.prompt_logprobs]

    for history, options in ((HISTORY, {}), (HISTORY[:2], {"parent_turn": FIRST_TURN})):
        messages = [{"role": role, "content": content} for role, content in history] + turn
        expected = oracle.apply_chat_template(messages, return_dict=False)
        assert await prompt_of(turn, session_id=CHAT_SESSION, **options) == expected
    assert await prompt_of([102], session_id=TOKEN_SESSION) == [*TOKENS, 102]

    dump = STORED / "requests.jsonl"
    command = [*KVBATON, "replay", dump, "--address", real.address]
    replayed = await asyncio.to_thread(subprocess.run, command, capture_output=True, check=True)
    hello, bye, sampled, yes = map(json.loads, replayed.stdout.splitlines())
    assert (hello["text"], bye["text"], yes["text"], len(sampled["token_ids"])) == (
        "Hello",
        "Bye",
        '"yes"',
        3,
    )
    entry = list(read_dump(dump))[2]
    assert (entry.seed, entry.top_k, entry.options) == (7, 5, {"logprobs": 1, "logit_bias": {"50": 2.0}})
