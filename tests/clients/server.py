"""`kvbaton serve` over a tiny model that follows scripts, and what that server saw of each turn."""

import json
import os
import shutil
from collections.abc import Callable
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from transformers import AddedToken, AutoTokenizer

from kvbaton.client import Client
from kvbaton.observability.request_dump import read_dump
from testing.served import Served, metrics, wait_until
from tests.e2e.probes import ON_CPU, Collector, attributes
from tests.tiny_hybrids import save_tiny
from tests.tiny_models import save_tiny_model

MODEL, KEY, CONTEXT = "tiny", "a-key", 65536
ADMIN_KEY = "admin"


class Turn(NamedTuple):
    """What the model is to write. Each call is a name and its arguments."""

    thought: str
    text: str = ""
    calls: tuple = ()


class Seen(NamedTuple):
    """A request, from the server's dump and its trace."""

    prompt: str
    tokens: int
    cached: int


def json_call(name, arguments):
    return json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)


def xml_call(name, arguments):
    texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
    parameters = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    return f"<function={name}>\n{parameters}</function>"


class Family(NamedTuple):
    """A kind of model, its chat template, and how it writes calls."""

    save: Callable
    template: Path
    write_call: Callable
    before_calls: str  # after text


def save_dense(folder, **config):
    save_tiny_model(folder, "qwen3", num_hidden_layers=1, **config)


def save_hybrid(folder, **config):
    """Its recurrent layer can reuse a prefix only from a snapshot."""
    save_tiny(
        folder, "qwen3_5", num_hidden_layers=2, layer_types=["linear_attention", "full_attention"], **config
    )


def families():
    if not (data := os.environ.get("KVBATON_TEST_DATA")):
        return {"plain": Family(save_dense, Path(__file__).with_name("plain.jinja"), json_call, "\n")}
    templates = Path(data) / "chat-templates"
    return {
        "qwen3": Family(save_dense, templates / "trl-qwen3.jinja", json_call, "\n"),
        "qwen3.6": Family(save_hybrid, templates / "trl-qwen3_6.jinja", xml_call, "\n\n"),
    }


class ScriptedServer:
    def __init__(self, served, folder, family, tokenizer, collector):
        served.client.close()
        served.client = Client(served.address, admin_key=ADMIN_KEY)
        self.url, self._served, self._folder = served.url, served, folder
        self._family, self._tokenizer, self._collector = family, tokenizer, collector

    def script(self, scripts):
        """Empty the prefix cache, and from now on answer each of these tasks with its turns."""
        written = {task: list(map(self._written, turns)) for task, turns in scripts.items()}
        (self._folder / "scripts.json").write_text(json.dumps(written))
        wait_until(lambda: not self._served.pages_held())
        self._served.client.flush_cache()

    def _written(self, turn):
        calls = "\n".join(
            f"<tool_call>\n{self._family.write_call(*call)}\n</tool_call>" for call in turn.calls
        )
        return turn.thought, self._family.before_calls.join(filter(None, (turn.text, calls)))

    @contextmanager
    def watching(self, refusals=0):
        """Gives a list that afterwards has every request of the block. None may fail."""
        seen, before, pages = [], self._ended(), self._pages_moved()
        refused = self._refused()
        yield seen
        assert self._refused() == refused + refusals, self._served.log[-3000:]
        ended = self._ended()
        wait_until(lambda: len(self._spans()) == ended)
        spans = self._spans()[before:]
        assert [span["error.type"] for span in spans if "error.type" in span] == [], self._served.log[-3000:]
        wait_until(lambda: all(span["gen_ai.response.id"] in self._prompts() for span in spans))
        wait_until(lambda: self._pages_moved() > pages, 10)
        prompts = self._prompts()
        for span in spans:
            prompt = prompts[span["gen_ai.response.id"]]
            cached = span["gen_ai.usage.cache_read.input_tokens"]
            seen.append(Seen(self._tokenizer.decode(prompt), len(prompt), cached))

    def _ended(self):
        wait_until(lambda: not metrics(self.url, ADMIN_KEY)["kvbaton_open_streams"])
        return int(metrics(self.url, ADMIN_KEY).get("kvbaton_requests_total", 0))

    def _refused(self):
        return metrics(self.url, ADMIN_KEY).get("kvbaton_refusals_total", 0)

    def _pages_moved(self):
        return self._served.workers()["decode-0"].pages_received

    def _spans(self):
        return [attributes(span) for _, span in self._collector.spans if span.name == f"chat {MODEL}"]

    def _prompts(self):
        dumps = (self._folder / "requests").iterdir()
        return {entry.request_id: entry.token_ids for dump in dumps for entry in read_dump(dump)}


@contextmanager
def scripted_server(folder, family):
    tokenizer = AutoTokenizer.from_pretrained(Path(os.environ["CLIENTS"]) / "tokenizer")
    tags = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in tags])  # as in Qwen's
    tokenizer.chat_template = family.template.read_text()
    tokenizer.model_max_length = CONTEXT
    tokenizer.save_pretrained(folder)
    shape = {"num_attention_heads": 1, "num_key_value_heads": 1}
    family.save(folder, vocab_size=len(tokenizer), max_position_embeddings=CONTEXT, **shape)

    site = shutil.copytree(Path(__file__).with_name("site"), folder / "site")
    (info := site / "scripted-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: scripted\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[kvbaton.logit_processors]\nscripted = scripted:scripted\n")

    collector = Collector()
    flags = ["--prefill", 1, "--decode", 1, "--served-model-name", MODEL, "--api-key", KEY, *ON_CPU]
    flags += ["--admin-key", ADMIN_KEY]
    flags += ["--kv-tokens", 2 * CONTEXT, "--otlp-endpoint", collector.endpoint]
    flags += ["--record", "always", "--record-dir", folder / "requests"]
    environment = {"PYTHONPATH": str(site), "SCRIPTS": str(folder / "scripts.json")}
    try:
        with Served(folder, *flags, environment=environment, log_path=folder / "log") as served:
            yield ScriptedServer(served, folder, family, tokenizer, collector)
    finally:
        collector.server.stop(0)
