import asyncio
import json
import subprocess
import sys
from contextlib import suppress

import jsonschema
import psutil
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from tokenizers import Tokenizer, models

from kvbaton.errors import RequestError
from kvbaton.rpc.lifecycle import wait_for
from kvbaton.tokenizer.protocol.request import Options, Request
from kvbaton.tokenizer.structured_output import compiler
from kvbaton.tokenizer.structured_output.checker import Checker
from kvbaton.tokenizer.structured_output.child import MEMORY_BYTES
from kvbaton.tokenizer.structured_output.lark import json_rule
from kvbaton.tokenizer.tokenization.tokenizer import Vocabulary
from tests.tokenizer.grammar_kit import WEATHER, allows, babble, compile_request, new_grammars

DRAFT_7 = "http://json-schema.org/draft-07/schema#"
FRAME = 'start: "So: " answer ";" | other\nother: "No" '


async def compiled(using=None, frame="", **options):
    return await compile_request(Request("Hi", Options(**options)), frame, using)


def tag(begin, end, trigger):
    return {"structures": [{"begin": begin, "schema": WEATHER, "end": end}], "triggers": [trigger]}


def children():
    found = set()
    for each in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):  # An earlier test's pool may be stopping.
            if "spawn_main" in " ".join(each.cmdline()):
                found.add(each)
    return found


@pytest.fixture
def checks(monkeypatch):
    seen, check = [], Checker.check
    monkeypatch.setattr(Checker, "check", lambda *given: seen.append(given[2]) or check(*given))
    return seen


def test_an_unconstrained_request_has_no_grammar():
    assert compiler.source_of(Request("Hi", Options(ignore_eos=True)), "") is None


@pytest.mark.parametrize("schema", [WEATHER, json.dumps(WEATHER), {"$schema": DRAFT_7} | WEATHER])
async def test_a_schema_binds_the_answer(schema):
    grammar = await compiled(json_schema=schema)
    assert allows(grammar, json.dumps({"city": "Köln", "days": 2}, indent=4, ensure_ascii=False))
    for wrong in ('{"days": 2}', '{"city": "Rome", "days": 4}', 'Sure: {"city": "Rome"}', '{"city": "Rome"'):
        assert not allows(grammar, wrong)
    for seed in range(3):
        jsonschema.validate(json.loads(babble(grammar, seed)), WEATHER)


async def test_whitespace_is_bounded():
    for options, frame in (
        ({"json_schema": WEATHER}, "%s"),
        ({"structural_tag": tag("<f>", "</f>", "<f>")}, "<f>%s</f>"),
    ):
        grammar = await compiled(**options)
        assert allows(grammar, frame % ('{"city": "Rome"' + " \n" * 16 + "}"))
        assert not allows(grammar, frame % ('{"city": "Rome"' + " \n" * 17 + "}"))


@pytest.mark.parametrize(
    ("options", "right", "wrong"),
    [
        ({"regex": r"\d{3}/[a-c]+"}, "123/abc", "123/abd"),
        ({"regex": r"^(yes|no)$"}, "yes", "yes!"),
        ({"regex": ""}, "", "a"),
        ({"json_schema": {}}, "[1, null]", "[1,]"),
        ({"ebnf": 'root ::= "(" root ")" | [0-9]+'}, "((42))", "((42)"),
        ({"ebnf": 'start: "(" start ")" | /[0-9]+/'}, "((42))", "((42)"),
    ],
)
async def test_each_syntax(options, right, wrong):
    grammar = await compiled(**options)
    assert allows(grammar, right) and not allows(grammar, wrong)
    framed = await compiled(frame=FRAME, **options)
    assert allows(framed, f"So: {right};") and allows(framed, "No")
    assert not allows(framed, f"So: {wrong};") and not allows(framed, right)


async def test_a_frame_holds_tags_and_schemas_of_differing_strictness():
    loose, strict = json_rule({"uniqueItems": True}), json_rule(WEATHER, strict=True)
    frame = f'start: "Hm." answer | "1" {loose} | "2" {strict}'
    grammar = await compiled(frame=frame, structural_tag=tag("<f>", "</f>", "<f>"))
    assert allows(grammar, 'Hm. So <f>{"city": "Rome"}</f>.') and not allows(grammar, "Hm. So <f>{}</f>.")
    assert allows(grammar, "1[1, 1]") and allows(grammar, '2{"city": ""}') and not allows(grammar, "2{}")


@pytest.mark.parametrize(
    ("begin", "end", "trigger"),
    [
        ("<function=weather>", "</function>", "<function="),
        ("<city>", "</city>", "<city>"),
        ("<tool_call>\n", "\n</tool_call>", "<tool_call>"),
        ("<tool_call>", "</tool_call>", "<tool"),
        ('🌍 "at":', "", "🌍"),
    ],
)
async def test_a_trigger_starts_a_structure_in_free_text(begin, end, trigger):
    grammar = await compiled(structural_tag=tag(begin, end, trigger))
    good, bad = begin + '{"city": "Rome"}' + end, begin + '{"town": "Rome"}' + end
    assert allows(grammar, "Just < text.")
    assert allows(grammar, f"First\n{good} and {good}")
    assert not allows(grammar, f"First\n{good} and {bad}")
    assert not allows(grammar, bad[:3], bad[3:])


@pytest.mark.parametrize(
    ("options", "field", "words"),
    [
        ({"json_schema": "{"}, "json_schema", "not valid"),
        ({"json_schema": "[]"}, "json_schema", "object"),
        ({"json_schema": '{"a":' * 20000}, "json_schema", "not valid"),
        ({"json_schema": {"type": "text"}}, "json_schema", "text"),
        ({"json_schema": {"uniqueItems": True}, "strict_schema": True}, "json_schema", "uniqueItems at #"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "json_schema", "minimum"),
        ({"regex": "a" * 999 + "("}, "regex", "unclosed group"),
        ({"regex": "(?=a)b"}, "regex", "look-around"),
        ({"regex": "\ud800"}, "regex", "surrogate"),
        ({"regex": "a" * 2**18 + "a"}, "regex", "the limit is 262144"),
        ({"ebnf": ""}, "ebnf", "root"),
        ({"ebnf": "root ::= missing"}, "ebnf", "missing"),
        ({"ebnf": "start: <|no_such_token|>"}, "ebnf", "no_such_token"),
        ({"ebnf": "start: a\na[temperature=0.1]: /a+/"}, "ebnf", "temperature"),
        ({"structural_tag": {"structures": []}}, "structural_tag", "structures"),
        ({"structural_tag": tag("<a>", "", "<b")}, "structural_tag", "'<a>'"),
        ({"structural_tag": tag("<a>", "", "") | {"triggers": ["<a", "<b"]}}, "structural_tag", "'<b'"),
        ({"regex": "a", "ebnf": "start: /a/"}, "regex", "ebnf"),
        ({"frame": "start: " + json_rule({"uniqueItems": True}, True, "f")}, "tools", "for 'f', uniqueItems"),
        ({"frame": "start: a\n#" + "a" * 2**22}, "tools", "the limit is 4194304"),
        ({"frame": FRAME, "regex": "("}, "regex", "unclosed group"),
        ({"frame": FRAME, "ebnf": "start: a\na[stop=/b/]: /a+/"}, "ebnf", "stop"),
        ({"frame": FRAME, "ebnf": 'start: "a"\n}\nb: %lark {\nstart: "b"'}, "ebnf", "cannot be compiled"),
        ({"frame": FRAME, "json_schema": {"type": "text"}, "tools": [{}]}, "json_schema", "text"),
        ({"frame": FRAME + json_rule({"type": "text"}), "regex": "a", "tools": [{}]}, "tools", "text"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos", "regex"),
        ({"json_schema": {}, "min_tokens": 1}, "min_tokens", "json_schema"),
    ],
)
async def test_refusals(options, field, words):
    with pytest.raises(RequestError) as caught:
        await compiled(**options)
    assert caught.value.field == field and words in caught.value.message
    assert len(caught.value.message) < 400 and "\n" not in caught.value.message


async def test_a_reference_reads_no_file_and_no_url(tmp_path):
    (tmp_path / "schema.json").write_text("{}")
    asked = []

    async def answer(request):
        asked.append(request.path)
        return web.json_response({})

    async with RawTestServer(answer) as server:
        for url in ((tmp_path / "schema.json").as_uri(), str(server.make_url("/schema.json"))):
            assert await compiled(json_schema={"$ref": url})
            with pytest.raises(RequestError, match=r"json_schema cannot be compiled: \$ref at #"):
                await compiled(json_schema={"$ref": url}, strict_schema=True)
    assert not asked


def chain(length):
    links = {str(at): {"properties": {"a": {"$ref": f"#/$defs/{at + 1}"}}} for at in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {}}}


async def test_a_grammar_that_overflows_the_compiler_fails_alone():
    with pytest.raises(RequestError, match="json_schema is too deep"):
        await compiled(json_schema=chain(4000))
    assert await compiled(json_schema=chain(40))


SLOW = "root ::= a0\n" + "".join(f"a{at} ::= a{at + 1}\n" for at in range(12000)) + 'a12000 ::= "a"'


async def test_a_slow_grammar_is_stopped_and_holds_up_no_other():
    mine = new_grammars(timeout=0.5)
    slow = asyncio.create_task(compiled(mine, ebnf=SLOW))
    await asyncio.sleep(0)
    assert await compiled(mine, regex="a+")
    with pytest.raises(RequestError, match=r"ebnf took longer .* 0\.5 s"):
        await slow
    assert await compiled(mine, regex="b+")


async def test_a_compiler_has_a_memory_limit_and_is_replaced_if_it_dies_while_idle():
    mine, before = new_grammars(), children()
    assert await compiled(mine, regex="a+")
    (idle,) = children() - before
    assert idle.rlimit(psutil.RLIMIT_DATA) == (MEMORY_BYTES, MEMORY_BYTES)
    idle.kill()
    assert await wait_for(lambda: has_ended(idle), 5)
    assert await compiled(mine, regex="b+")


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize("busy", [False, True])
async def test_a_killed_server_leaves_no_process_and_no_warning(busy, tmp_path):
    program = f"""
import sys
from kvbaton.tokenizer.structured_output.checker import Checker, configure_subprocesses
configure_subprocesses()
checker, slow = Checker(lambda: {{"tokenizer": "byte"}}), sys.stdin.read()
checker.check("regex", "a", 5)
print(flush=True)
checker.check("ebnf", slow, 1) if {busy} else __import__("signal").pause()
"""
    (tmp_path / "pickle.py").write_text("raise SystemExit('imported from the working directory')")
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    server = await asyncio.create_subprocess_exec(sys.executable, "-P", "-c", program, cwd=tmp_path, **pipes)
    try:
        server.stdin.write(SLOW.encode())
        server.stdin.close()
        assert await server.stdout.readline(), await server.stderr.read()
        family = psutil.Process(server.pid).children()
        assert family and await wait_for(
            lambda: not busy or any(each.num_threads() > 1 for each in family), 5
        )
    finally:
        server.kill()
    assert await wait_for(lambda: all(map(has_ended, family)), 10)
    assert await server.communicate() == (b"", b"")


async def test_the_cache_keeps_what_was_used_last(checks, monkeypatch):
    monkeypatch.setattr(compiler, "CACHED_GRAMMARS", 2)
    mine = new_grammars()
    for regex in "xyxzxy":
        await compiled(mine, regex=regex)
    assert checks == list("xyzy")
    monkeypatch.setattr(compiler, "CACHED_CHARACTERS", 10)
    mine = new_grammars()
    for regex in "ww":
        await compiled(mine, regex=regex)
    assert checks == list("xyzyww")


async def test_a_burst_compiles_once_on_each_compiler(checks):
    assert len(set(await asyncio.gather(*(compiled(regex="burst") for _ in range(20))))) == 1
    assert len(checks) <= compiler.COMPILERS


async def test_a_tokenizer_without_bytes_is_refused():
    words = Vocabulary(Tokenizer(models.WordLevel({"a": 0, "?": 1}, unk_token="?")))
    with pytest.raises(RequestError, match="regex cannot be used with this model's tokenizer"):
        await compiled(compiler.GrammarCompiler(words, 2, frozenset({1}), 5), regex="a")
