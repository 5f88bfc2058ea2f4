import json
import shutil

import openai
import pytest
from tokenizers import Tokenizer, processors

from kvbaton.checkpoint.checkpoint import open_checkpoint
from kvbaton.errors import RequestError, StartupError
from kvbaton.sampling_params import sampling_defaults
from kvbaton.tokenizer.model_info import load_model
from kvbaton.tokenizer.protocol.request import Chat, Options, Request
from kvbaton.tokenizer.tokenization.chat_template import ChatTemplate
from kvbaton.tokenizer.tokenization.template_files import find_templates
from tests.tokenizer.scripted import CHAT, MODEL, checkpoint, ids, oracle, serving, settings_with

TEMPLATE = "{% for m in messages %}«{{ m.content }}»\n{% endfor %}{{ mark }}\n"


def load(folder):
    settings = settings_with(model=str(folder), served_model_name="mine")
    return load_model(settings, open_checkpoint(settings, weights=False))


async def test_a_checkpoint_brings_its_own_bos_end_tokens_and_defaults(tmp_path):
    tokenizer = Tokenizer.from_file(str(checkpoint().folder / "tokenizer.json"))
    bos = "<|im_start|>"
    tokenizer.post_processor = processors.TemplateProcessing(single=f"{bos} $A", special_tokens=[(bos, 1)])
    tokenizer.enable_truncation(2)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    files = {
        "config.json": checkpoint().config | {"eos_token_id": 5, "vocab_size": 40000},
        "generation_config.json": {"eos_token_id": [6, 7], "temperature": 0.5, "top_k": 20},
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": bos,
            "eos_token": "<|im_end|>",
            "chat_template": "{{ bos_token }}{{ messages[0].content }}{{ n }}",
        },
    }
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    async with serving(load(tmp_path)) as api_server:
        await api_server.grpc.generate(
            CHAT, model="mine", max_tokens=1, top_k=0, chat_template_kwargs={"n": 3}
        )
        engine_request = api_server.engine.request
        assert engine_request.prompt == [1, *ids("Hello3")]
        assert (
            engine_request.sampling.stop_token_ids,
            engine_request.sampling.temperature,
            engine_request.sampling.top_k,
        ) == (
            {2, 5, 6, 7},
            0.5,
            0,
        )
        assert await api_server.grpc.tokenize("a b c") == [1, *ids("a b c")]
        assert await api_server.grpc.tokenize("a b c", add_special_tokens=False) == ids("a b c")
        with pytest.raises(RequestError, match="39999"):  # a token that the model has no row for
            await api_server.grpc.generate(oracle().decode([45000]))


def test_a_checkpoint_without_a_tokenizer_ends_start_up(tmp_path):
    shutil.copy(checkpoint().folder / "config.json", tmp_path)
    with pytest.raises(StartupError, match="tokenizer") as caught:
        load(tmp_path)
    assert "\n" not in str(caught.value)


def test_generation_defaults():
    assert sampling_defaults({})["temperature"] == 1
    assert sampling_defaults({"do_sample": False, "temperature": 0.7})["temperature"] == 0
    with pytest.raises(StartupError, match="top_p in generation_config"):
        sampling_defaults({"top_p": 7})


def render(argument, **options):
    chat = Chat(CHAT)
    return ChatTemplate(oracle(), find_templates(oracle(), argument)).render(
        chat, Request(chat, Options(**options))
    )


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("t.jinja", TEMPLATE.encode()),
        ("t.jinja", TEMPLATE.replace("\n", "\r\n").encode("utf-8-sig")),
        ("t.txt", TEMPLATE.replace("\n", "\r\n").encode("utf-16")),
        ("tokenizer_config.json", json.dumps({"chat_template": TEMPLATE}).encode()),
    ],
    ids=["plain", "bom-crlf", "utf-16", "json"],
)
def test_a_template_file_is_read_as_it_was_saved(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert render(str(tmp_path / name), chat_template_kwargs={"mark": "!"}) == "«Hello»\n!"


def test_a_template_may_be_text_of_any_length():
    assert render("{# " + "x" * 5000 + " #}" + TEMPLATE) == "«Hello»\n"


def test_a_bad_template_ends_start_up(tmp_path):
    (tmp_path / "latin.jinja").write_bytes(TEMPLATE.encode("latin-1"))
    (tmp_path / "empty.jinja").touch()
    for argument, words in (
        ("missing.jinja", "neither a file"),
        ("\n{% for %}", "line 2"),
        (tmp_path, "cannot read"),
        (tmp_path / "latin.jinja", "UTF-8"),
        (tmp_path / "empty.jinja", "must hold"),
    ):
        with pytest.raises(StartupError, match=words):
            ChatTemplate(oracle(), find_templates(oracle(), str(argument)))


def test_a_template_may_refuse_a_chat():
    with pytest.raises(RequestError, match="no such chat"):
        render("{{ raise_exception('no such chat') }}")


async def test_a_model_answers_to_each_of_its_names():
    model = load_model(settings_with(served_model_name="chat, gpt-4o,chat,"), checkpoint())
    async with serving(model) as server:
        assert [(each.id, each.parent) async for each in server.openai.models.list()] == [
            ("chat", None),
            ("gpt-4o", None),
        ]
        for name in ("chat", "gpt-4o"):
            assert (await server.openai.chat.completions.create(model=name, messages=CHAT)).model == name
        with pytest.raises(openai.NotFoundError, match="'chat', 'gpt-4o'"):
            await server.openai.chat.completions.create(model=MODEL, messages=CHAT)
