"""`kvbaton check`, against the sizes that `transformers` and a running worker have."""

import json
import re
import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from kvbaton.checkpoint.checkpoint import open_checkpoint
from kvbaton.cli import check as command
from kvbaton.cli.main import build_parser
from kvbaton.config.settings import ServeSettings, WorkerSettings
from kvbaton.errors import StartupError
from kvbaton.worker.startup.inspection import inspect
from testing.served import free_ports
from tests.checkpoint.test_downloads import SHARDS, hub  # noqa: F401
from tests.mesh.test_families import FAMILIES
from tests.mock_hub import NAME
from tests.tiny_models import TINY, save_tiny_model, save_tiny_tokenizer
from tests.worker.models.test_published import NAMES, REFUSED
from tests.worker.runner.driving import open_runner


@pytest.fixture
def check(capsys, monkeypatch):
    def run(*words, gpus=()):
        monkeypatch.setattr(command, "free_gpu_memory", lambda: list(gpus))
        arguments = build_parser().parse_args(["check", *map(str, words)])
        return arguments.run(arguments), capsys.readouterr().out

    return run


def rows(out):
    """(GPUs, KV tokens, layout, flags) of each line of the table."""
    found = re.findall(r"^  (\d+) +about ([\d,]+) +(.*?)  +(.*)$", out, re.MULTILINE)
    return [(int(gpus), int(tokens.replace(",", "")), *rest) for gpus, tokens, *rest in found]


@pytest.mark.parametrize("name", NAMES)
def test_a_published_config_passes_at_full_size_or_is_refused_with_its_reason(test_data, name):
    settings = WorkerSettings(model=str(test_data / "configs" / name), kvstore="unused:1")
    try:
        report = inspect(settings, open_checkpoint(settings, weights=False), 2 << 40)
    except StartupError as error:
        assert re.search(REFUSED[name], str(error))
    else:
        assert name not in REFUSED and report.kv_tokens > 100_000


def test_it_says_how_large_a_model_is_and_which_layouts_hold_it(test_data, check):
    folder = test_data / "configs/Qwen--Qwen3-32B"
    with torch.device("meta"):
        parameters = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).num_parameters()
    code, out = check(folder, gpus=[80_000])
    assert f"{2 * parameters / 2**30:.1f} GiB as bfloat16" in out and "256.0 KiB a token" in out
    # Two copies of the weights do not fit on one GPU, so the default layout there has one.
    assert [(gpus, layout) for gpus, _, layout, _ in rows(out)][:2] == [(1, "unified"), (2, "split")]
    assert code == check(folder, gpus=[80_000] * 2)[0] == 0 and "1 GPUs, it fits" in out
    code, out = check(folder, "--prefill", 1, "--decode", 1, gpus=[80_000])
    assert code == 1 and "on 1 of this machine's 1 GPUs, it does not fit" in out

    code, out = check(folder, "--gpu-memory-gib", 23, "--kv-dtype", "fp8")
    (gpus, tokens, _, flags), *_ = rows(out)
    assert (code, gpus, flags) == (0, 4, "--unified 1 --unified-tp 4") and "this machine" not in out
    assert 0.4 < tokens * 128 * 1024 / (4 * 23 * 2**30 - 2 * parameters) < 1
    assert "No worker of up to 8 GPUs holds it" in check(folder, "--gpu-memory-gib", 8)[1]


@pytest.mark.slow
def test_it_lays_a_model_out_over_nodes_if_none_holds_it(test_data, check):
    out = check(test_data / "configs/deepseek-ai--DeepSeek-R1")[1]
    found = re.findall(r"^  16 +about ([\d,]+)(?: x (\d+))? +(\w+) +--nnodes 2 (.*)$", out, re.MULTILINE)
    tokens = {(role, flags): int(each.replace(",", "")) * int(dp or 1) for each, dp, role, flags in found}
    assert "No worker of up to 8 GPUs holds it" in out and ("prefill", "--tp 8 --pp 2") in tokens
    # Every TP rank stores the whole latent, so only DP ranks add capacity.
    assert (
        tokens["any", "--tp 16"]
        < tokens["any", "--tp 8 --dp 2"]
        < tokens["any", "--dp 16 --chunk-tokens 1024"]
    )
    # Sixteen chunks of this size would take 21 GiB in each rank's experts.
    assert (
        "--nnodes 2 --dp 16"
        not in check(test_data / "configs/deepseek-ai--DeepSeek-R1", "--chunk-tokens", 8192)[1]
    )
    assert "--nnodes 4" not in out and "--nnodes" not in check(test_data / "configs/Qwen--Qwen3-32B")[1]


@pytest.mark.parametrize(
    ("family", "options"),
    [("gemma3", {"max_adapters": 2}), ("qwen3_5_moe", {"weight_dtype": "fp8"}), ("gpt2", {})],
)
def test_the_sizes_are_those_of_a_worker_that_has_started(tmp_path, family, options):
    FAMILIES[family][0](tmp_path)
    runner = open_runner(tmp_path, **options)
    report = inspect(runner._settings, open_checkpoint(runner._settings, weights=False), None)
    assert report.weight_bytes == runner._params.nbytes
    assert report.token_bytes * runner.pool.page_size == runner.pool.page_bytes
    assert 2048 <= report.kv_tokens <= runner.pool.pages * runner.pool.page_size


def test_it_names_the_parsers_and_refuses_what_serve_would(test_data, tmp_path, check):
    save_tiny_model(tmp_path, "qwen3")
    with pytest.raises(StartupError, match="tokenizer"):
        check(tmp_path)
    save_tiny_tokenizer(tmp_path)
    assert "it has no chat template" in check(tmp_path)[1]
    shutil.copy(test_data / "chat-templates/trl-qwen3.jinja", tmp_path / "chat_template.jinja")
    assert "tool calls: hermes; reasoning: qwen3" in check(tmp_path)[1]
    assert "tool calls: qwen3_xml" in check(tmp_path, "--tool-call-parser", "qwen3_xml")[1]
    template = json.dumps({"chat_template": (tmp_path / "chat_template.jinja").read_text()})
    (tmp_path / "chat_template.jinja").rename(tmp_path / "chat_template.json").write_text(template)
    assert "tool calls: hermes" in check(tmp_path)[1]
    assert "on 3 of those GPUs, it fits" in check(tmp_path, "--decode-tp", 2, "--gpu-memory-gib", 8)[1]
    for flags, cause in (
        (["--decode-tp", 3, "--gpu-memory-gib", 8], "a tp size of 3 does not divide"),
        (["--decode-tp", 3], "a tp size of 3 does not divide"),
        (["--speculate", "mtp"], "config has none"),
        (["--cache", "latent"], "--cache latent cannot work"),
        (["--device", "cuda:1"], "cuda:1 is not available"),
    ):
        with pytest.raises(StartupError, match=cause):
            check(tmp_path, *flags)


@pytest.mark.parametrize(
    ("files", "cause"),
    [(["model.gguf"], "is in GGUF"), (["config.json", "pytorch_model.bin"], "weights must be safetensors")],
)
def test_weights_in_another_format_are_refused(tmp_path, check, files, cause):
    for name in files:
        (tmp_path / name).write_text(json.dumps(TINY | {"model_type": "llama"}))
    with pytest.raises(StartupError, match=cause):
        check(tmp_path)


def test_a_head_that_cannot_be_used_is_refused(test_data, tmp_path, check):
    FAMILIES["deepseek_v3"][0](tmp_path, num_nextn_predict_layers=1)
    with pytest.raises(StartupError, match="not among its weights"):
        check(tmp_path, "--speculate", "mtp")
    with pytest.raises(StartupError, match="mtp is not supported for minimax_m2"):
        check(test_data / "configs/MiniMaxAI--MiniMax-M2.5", "--speculate", "mtp")


def publish(hub, folder, **changes):  # noqa: F811
    save_tiny_tokenizer(folder)
    hub.files |= {path.name: path.read_bytes() for path in folder.glob("tokenizer*")}
    hub.files["config.json"] = json.dumps(TINY | {"model_type": "llama"} | changes).encode()


def test_it_downloads_no_weights_but_knows_whether_there_are_any(hub, tmp_path, check):  # noqa: F811
    publish(hub, tmp_path)
    assert f"{NAME} is supported" in check(NAME)[1]
    assert not any(path.endswith(".safetensors") for path in hub.paths)
    del hub.files[min(SHARDS)]
    with pytest.raises(StartupError, match=f"has no {min(SHARDS)}"):
        check(NAME)


@pytest.mark.slow
def test_serve_refuses_before_it_downloads_weights(hub, tmp_path):  # noqa: F811
    publish(hub, tmp_path, hidden_act="relu")
    http_port, grpc_port = map(str, free_ports(2))
    arguments = build_parser().parse_args(["serve", NAME, "--http-port", http_port, "--grpc-port", grpc_port])
    with pytest.raises(StartupError, match="hidden_act of 'relu' is not supported"):
        arguments.run(arguments)
    assert hub.paths and not any(path.endswith(".safetensors") for path in hub.paths)


def test_weights_that_cannot_fit_are_not_downloaded(test_data, monkeypatch):
    monkeypatch.setattr(command, "free_gpu_memory", lambda: [80_000])
    settings = ServeSettings(model=str(test_data / "configs/Qwen--Qwen3-32B"), prefill=1)
    with pytest.raises(StartupError, match=r"need 2 x 61\.0 GiB as bfloat16 on a GPU that has 78\.1 GiB"):
        command.before_download(settings, open_checkpoint(settings, weights=False))
