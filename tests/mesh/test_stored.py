"""Records and a dump that `kvbaton serve` of commit e3cebe2 wrote. Never write these files again."""

import asyncio
import json
import shutil
import subprocess
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from kvbaton.checkpoint.checkpoint import open_checkpoint
from kvbaton.cluster.desired_state import DesiredStateClient, WeightUpdate
from kvbaton.cluster.fingerprint import VERSION
from kvbaton.config.settings import ModelSettings
from kvbaton.observability.request_dump import read_dump
from kvbaton.v1.admin_pb2 import UpdateWeightsRequest
from testing.oracle import greedy
from testing.served import KVBATON
from tests.mesh.rig import eventually
from tests.tiny_models import save_tiny_model
from tests.tokenizer.sessions.test_sessions import store

STORED = Path(__file__).parents[1] / "stored" / "format-1"
CHAT_SESSION, FIRST_TURN = "2c3caaedb357a5fee323df1351c184e2", "3746c76b04d1260e493e1c91"
TOKEN_SESSION, TOKENS = "c0f64e0abc37f66fb3e5b235a42a5731", [100, 101, 315, 281, 4]
HISTORY = [("user", "Grüße"), ("assistant", "Hello"), ("user", "More"), ("assistant", "Bye")]
# What that release computes for the two checkpoints of `save_formula_model`.
BASE_KEY, TUNED_IDENTITY = "fb6d794116299424", "31344be4c72efb77ed9119029fcd581e"


async def test_the_desired_state_is_found_by_its_model(tmp_path):
    model = open_checkpoint(ModelSettings(model=str(STORED / "model")), weights=False)
    async with store(shutil.copy(STORED / "records.sqlite", tmp_path)) as records:
        contents = await DesiredStateClient(records, model.identity()).refresh()
    assert contents.paused and contents.adapters["a"].state == "ready"
    assert [weights.version for weights in contents.weights.values()] == ["step-1"]


def save_formula_model(folder, step):
    """Its weights follow a formula, so that their digests are the same with any version of torch."""
    save_tiny_model(folder, "llama")
    tensors = {
        name: ((torch.arange(each.numel()) * step % 61 - 30) / 256).view(each.shape).to(torch.bfloat16)
        for name, each in load_file(folder / "model.safetensors").items()
    }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


async def test_a_weight_update_that_the_first_release_recorded_is_still_served(real, tmp_path):
    base, tuned = save_formula_model(tmp_path / "base", 7), save_formula_model(tmp_path / "tuned", 11)
    options = {"max_tokens": 6, "temperature": 0, "ignore_eos": True}
    await real.serve(base, "p1", "d1", api_server={"skip_tokenizer": True}, load_roots=str(tmp_path))
    recorded = WeightUpdate("1-a", "old", "", tuned, TUNED_IDENTITY)
    await real.dispatcher.desired_state.change(lambda contents: contents.weights.update({BASE_KEY: recorded}))
    await eventually(
        lambda: all(each.report().fingerprint[VERSION] == "old" for each in real.workers.values())
    )
    answer = await real.client.generate([5, 6, 7], **options)
    assert list(answer.token_ids) == greedy(tuned, [5, 6, 7], 6) != greedy(base, [5, 6, 7], 6)
    assert await real.client.update_weights([UpdateWeightsRequest(folder="original")]) == "2"
    assert list((await real.client.generate([5, 6, 7], **options)).token_ids) == greedy(base, [5, 6, 7], 6)


async def test_sessions_go_on_beside_new_responses_and_the_dump_is_replayed(real, checkpoints, tmp_path):
    # The stored catalog is set aside, since its adapter's files are gone.
    places = {
        "records": shutil.copy(STORED / "records.sqlite", tmp_path),
        "catalog_records": f"{tmp_path}/new",
    }
    model = shutil.copytree(STORED / "model", tmp_path / "model")
    shutil.copy(checkpoints / "text" / "model.safetensors", model)
    await real.serve(model, "p1", "d1", store=places)
    oracle, turn = AutoTokenizer.from_pretrained(STORED / "model"), [{"role": "user", "content": "Again"}]
    scored = {"max_tokens": 1, "logprobs": 0, "prompt_logprobs_from": 0}

    async def prompt_of(prompt, **options):
        answer = await real.client.generate(prompt, **scored, **options)
        return [position.token.token_id for position in answer.prompt_logprobs]

    # Opening the file has added the tables by which responses are evicted.
    responses = real.http.responses
    first = await responses.create(model="tiny", input="Grüße", max_output_tokens=2)
    second = await responses.create(
        model="tiny", input="More", max_output_tokens=2, previous_response_id=first.id
    )
    other = (await real.add_api_server()).http.responses
    assert await other.retrieve(first.id) == first and await other.retrieve(second.id) == second
    inputs = [item.content[0].text async for item in other.input_items.list(second.id, order="asc")]
    assert (inputs[0], inputs[-1]) == ("Grüße", "More")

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
