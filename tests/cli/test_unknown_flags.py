import re
from pathlib import Path

import pytest

from kvbaton.cli.main import build_parser

PAGE = Path(__file__).parents[2] / "docs" / "coming-from-vllm.md"
PARSER = build_parser()


def errors(capsys, *arguments):
    with pytest.raises(SystemExit, match="2"):
        PARSER.parse_args(arguments)
    return capsys.readouterr().err.splitlines()


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("serve m --max-num-seqs 8", "use --max-running"),
        ("serve m --max_model_len=8", "use --context-length"),
        ("serve m -tp 2", "use --prefill-tp or --decode-tp or --unified-tp"),
        ("worker m --tensor-parallel-size 2", "use --tp"),
        ("serve --model m", "use MODEL"),
        ("serve m --speculative-config.method ngram", "use --speculate"),
        ("serve m --max-runing 8", "did you mean --max-running?"),
        ("serve m --max_running 8", "did you mean --max-running?"),
        ("serve m -device cpu", "did you mean --device?"),
        ("serve m --chunk 8", "did you mean --chunk-tokens?"),
        ("serve m --load-format safetensors", "in place of `dummy`, and otherwise leave it out"),
        ("serve m --tokenizer t", "leave it out: the model's own tokenizer is used"),
        ("bench --num-prompts 8", "use --requests"),
        ("serve m --max-cpu-logs 8", "see --help"),
        ("replay dump --pace", "did you mean --paced?"),
        ("status --max-num-seqs 8", "see --help"),
    ],
)
def test_an_unknown_flag_gets_the_nearest_of_its_command(capsys, arguments, advice):
    (line,) = errors(capsys, *arguments.split())
    assert line.startswith(f"kvbaton {arguments.split()[0]}: error: -") and line.endswith(advice)


def test_every_unknown_flag_is_named_and_no_value(capsys):
    lines = errors(capsys, "serve", "m", "--api-token=secret", "--enforce-eager", "--admin-api-key", "secret")
    assert [line.split()[3] for line in lines] == ["--api-token", "--enforce-eager", "--admin-api-key"]
    assert "secret" not in "".join(lines)


def test_each_row_of_the_manuals_table_is_the_error_that_its_flags_get(capsys):
    table = PAGE.read_text().partition("## Flags")[2].partition("## Metrics")[0]
    rows = [
        [re.findall("`(.+?)`", cell) for cell in line.split("|")[1:4]]
        for line in table.splitlines()
        if "| `" in line
    ]
    assert len(rows) > 40
    for vllm, sglang, ours in rows:
        for flag in {*vllm, *sglang} - {*ours}:
            (line,) = errors(capsys, "serve", "m", flag)
            assert f"use {' or '.join(ours)} " in f"{line} " if ours else "leave it out" in line
