"""Each client runs a tool loop of several turns, set up as docs/agents.md says."""

import json
import os
import random
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from canitoolcall.probe import BUILTIN_SCENARIOS

from tests.clients.conftest import CACHE_HITS
from tests.clients.server import CONTEXT, KEY, MODEL, Turn, families, scripted_server

PROGRAMS = Path(__file__).with_name("programs")
TASK = "Order two teapots for Zoë, if there are any."
NOTE = '  Für Zoë 🎁\n\t"Handle" with <care> & a \\ backslash'
ORDER = {
    "item": "007",
    "quantity": 2,
    "gift": True,
    "address": {"city": "Köln", "lines": ["3", "a b"]},
    "note": NOTE,
}
SHOPPING = [
    Turn("The stock comes first.", "I will look.", [("find_stock", {"item": "teapot"})]),
    Turn("Two models could do.", "", [("find_stock", {"item": "007"}), ("find_stock", {"item": "true"})]),
    Turn("One of them is there.", "", [("place_order", ORDER)]),
    Turn("That is all.", "Two teapots are on their way to Köln. 🫖"),
]
THANKED = Turn("Nothing is left.", "You are welcome.")
# By program: the ways in which it reaches the server.
SDKS = {
    "with_openai.py": ["chat", "responses", "stored-responses"],
    "with_openai_agents.py": ["chat", "responses"],
    "with_anthropic.py": ["messages"],
    "with_langchain.py": ["chat", "responses", "messages"],
    "with_litellm.py": ["chat", "messages"],
    "with_pydantic_ai.py": ["chat", "responses", "messages"],
    "with_vercel_ai.mjs": ["chat", "responses", "messages"],
}
# Over chat completions, these do not read `reasoning_content`, or do not send it back.
HIDE_THOUGHTS = {("with_langchain.py", "chat")}
FORGET_THOUGHTS = {*HIDE_THOUGHTS, ("with_openai_agents.py", "chat")}


def shop_rules():
    """A system prompt of some 3,000 tokens. Codex's and Claude Code's are longer."""
    chance = random.Random(0)
    return "You work in a shop. These are its rules.\n" + "\n".join(
        f"Article {number} may be sent back within {chance.randrange(7, 90)} days, if the seal is whole."
        for number in range(130)
    )


@pytest.fixture(scope="module", params=families())
def server(request, tmp_path_factory):
    if [name for name, link in psutil.net_if_stats().items() if link.isup] != ["lo"]:
        pytest.exit("clients may run only where there is nothing but loopback: use `make test-clients`")
    folder = tmp_path_factory.mktemp(request.param)
    with scripted_server(folder, families()[request.param]) as server:
        yield server


@pytest.fixture
def check_turns(request):
    def check(seen, script, results, *, keeps_thoughts=True):
        """`results` has, for each turn with calls, texts that only its tools could know. The user may speak next."""
        request.node.user_properties.append((CACHE_HITS, [(each.tokens, each.cached) for each in seen]))
        assert len(seen) == len(script)
        assert seen[0].cached == 0 and all(each.cached > 0.9 * each.tokens for each in seen[1:])
        for before, after, turn, texts in zip(seen, seen[1:], script, results, strict=False):
            latest = after.prompt.split("<|im_start|>assistant")[-2]
            answer, _, tool_responses = latest.partition("<|im_end|>")
            assert turn.text in answer and answer.count("<tool_call>") == len(turn.calls)
            assert (f"<think>\n{turn.thought}\n</think>" in answer) == keeps_thoughts
            assert texts and all(text in tool_responses and text not in before.prompt for text in texts)
            if keeps_thoughts:
                assert after.cached > before.tokens - 32  # all of it but its last page or two

    return check


@pytest.mark.parametrize(("program", "api"), [(program, api) for program in SDKS for api in SDKS[program]])
def test_sdk(server, run, project, check_turns, program, api):
    server.script({TASK: SHOPPING})
    shutil.copytree(PROGRAMS, project, dirs_exist_ok=True)
    (project / "node_modules").symlink_to(Path(os.environ["CLIENTS"]) / "node_modules")
    (project / "job.json").write_text(json.dumps({"model": MODEL, "rules": shop_rules(), "task": TASK}))
    node = program.endswith(".mjs")
    # Anthropic's tool runner first asks the server to keep the history, and then goes on without that.
    with server.watching(refusals=int(program == "with_anthropic.py")) as seen:
        output = run(
            "node" if node else "python",
            program,
            api,
            OPENAI_BASE_URL=f"{server.url}/v1",
            OPENAI_API_KEY=KEY,
            ANTHROPIC_BASE_URL=f"{server.url}/v1" if node else server.url,
            ANTHROPIC_API_KEY=KEY,
        )
    report = json.loads(output.splitlines()[-1])

    def receipt(call):
        """Parallel calls may run in any order."""
        (found,) = [each["receipt"] for each in report["ran"] if (each["name"], each["arguments"]) == call]
        return found

    assert len(report["ran"]) == sum(len(turn.calls) for turn in SHOPPING)
    receipts = [list(map(receipt, turn.calls)) for turn in SHOPPING[:-1]]
    check_turns(seen, SHOPPING, receipts, keeps_thoughts=(program, api) not in FORGET_THOUGHTS)
    thoughts = "" if (program, api) in HIDE_THOUGHTS else "".join(turn.thought for turn in SHOPPING)
    assert report["thoughts"] == thoughts
    assert report["answer"] == SHOPPING[-1].text


def test_codex(server, run, home, project, check_turns):
    (project / "secret.txt").write_text(secret := secrets.token_hex(8))
    lines = ['print("Grüße")', "", "    # <indented> & \\ kept"]
    # At each ⚡, only the tool's grammar keeps the model from spoiling the patch.
    patch = (
        "*** Begin Patch\n*** Add File: hello.py\n"
        + "".join(f"⚡+{line}\n" for line in lines)
        + "*** End Patch"
    )
    script = [
        Turn("I should read it.", "Reading.", [("exec_command", {"cmd": "cat secret.txt | tee copy.txt"})]),
        Turn("Now the new file.", "", [("apply_patch", {"input": patch})]),
        Turn("Is it there?", "", [("exec_command", {"cmd": "tr G g < hello.py"})]),
        Turn("It is.", "I wrote hello.py."),
        THANKED,
    ]
    server.script({(task := "Copy the secret, and write a greeting."): script})

    bundled = json.loads(run("codex", "debug", "models", "--bundled"))["models"]
    (entry,) = [each for each in bundled if each["slug"] == "gpt-5.5"]
    entry |= {"slug": MODEL, "context_window": CONTEXT, "upgrade": None, "supports_search_tool": False}
    (folder := home / ".codex").mkdir(exist_ok=True)
    (folder / "models.json").write_text(json.dumps({"models": [entry]}))
    (folder / "config.toml").write_text(f"""
        model = "{MODEL}"
        model_provider = "kvbaton"
        model_catalog_json = "models.json"
        model_reasoning_summary = "auto"

        [model_providers.kvbaton]
        name = "kvbaton"
        base_url = "{server.url}/v1"
        env_key = "KVBATON_API_KEY"
    """)
    with server.watching() as seen:
        command = ["codex", "exec", "--json", "--skip-git-repo-check", "--sandbox", "workspace-write"]
        output = run(*command, task, KVBATON_API_KEY=KEY)
        output += run(*command, "resume", "--last", "Thank you.", KVBATON_API_KEY=KEY)

    assert (project / "copy.txt").read_text() == secret
    assert (project / "hello.py").read_text().splitlines() == lines
    check_turns(seen, script, [[secret], ["A hello.py"], ["grüße"]])
    items = [
        event["item"] for event in map(json.loads, output.splitlines()) if event["type"] == "item.completed"
    ]
    assert [item["text"] for item in items if item["type"] == "reasoning"] == [
        turn.thought for turn in script
    ]
    texts = [item["text"] for item in items if item["type"] == "agent_message"]
    assert texts == [turn.text for turn in script if turn.text]


def test_claude_code(server, run, project, check_turns):
    (source := project / "secret.txt").write_text(secret := secrets.token_hex(8))
    target = project / "note.txt"
    edit = {"file_path": str(target), "old_string": "Zoë", "new_string": "42", "replace_all": False}
    script = [
        Turn("I should read it.", "Reading.", [("Read", {"file_path": str(source), "limit": 5})]),
        Turn("Now the new file.", "", [("Write", {"file_path": str(target), "content": f"{NOTE}\n"})]),
        Turn("The name is wrong.", "", [("Edit", edit)]),
        Turn("That is all.", "I wrote note.txt."),
        THANKED,
    ]
    server.script({(task := "Read the secret, and write a note."): script})
    command = ["claude", "--permission-mode", "acceptEdits", "--output-format", "json", "--print"]
    variables = {
        "ANTHROPIC_BASE_URL": server.url,
        "ANTHROPIC_API_KEY": KEY,
        "ANTHROPIC_MODEL": MODEL,
        **{f"ANTHROPIC_DEFAULT_{size}_MODEL": MODEL for size in ("HAIKU", "SONNET", "OPUS")},
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(CONTEXT),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "ENABLE_TOOL_SEARCH": "false",
    }
    with server.watching() as seen:
        outputs = [run(*command, task, **variables), run(*command, "--continue", "Thank you.", **variables)]

    assert target.read_text() == f"{NOTE}\n".replace("Zoë", "42")
    check_turns(seen, script, [[secret], ["created successfully"], ["has been updated"]])
    results = list(map(json.loads, outputs))
    assert [each["result"] for each in results] == [turn.text for turn in script[-2:]]
    assert results[0]["usage"]["cache_read_input_tokens"] == sum(each.cached for each in seen[:-1])


def test_the_probe_of_canitoolcall(server):
    event = {
        "title": "Review",
        "attendees": [{"name": "Ana", "email": "a@example.com"}],
        "location": {"city": "Berlin"},
    }
    paris, tokyo = (("get_weather", {"city": city}) for city in ("Paris", "Tokyo"))
    calls = {
        "single-call": [paris],
        "parallel-calls": [paris, tokyo],
        "nested-args": [("create_event", event)],
        "unicode-args": [("save_note", {"title": "Grüße", "body": "東京 🚀"})],
        "empty-args": [("get_server_time", {})],
        "forced-tool-choice": [paris],
        "reasoning-then-call": [("record_answer", {"answer": "9.9"})],
    }
    scripts = {}
    for scenario in BUILTIN_SCENARIOS:
        turn = Turn("Hm.", calls=calls[scenario.id]) if scenario.id in calls else Turn("Hm.", "Yes.")
        scripts[scenario.messages[0]["content"]] = [turn, turn]
    server.script(scripts)
    command = [
        sys.executable,
        "-m",
        "canitoolcall",
        "probe",
        "--base-url",
        f"{server.url}/v1",
        "--model",
        MODEL,
    ]
    result = subprocess.run(
        [*command, "--json", "-"], env={"CANITOOLCALL_API_KEY": KEY}, stdout=subprocess.PIPE
    )
    outcomes = [(each["status"], each["warnings"]) for each in json.loads(result.stdout)["outcomes"]]
    assert outcomes == [("pass", [])] * 3 * len(BUILTIN_SCENARIOS)
