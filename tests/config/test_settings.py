import argparse
import json

import pytest

from kvbaton.checkpoint.checkpoint import open_checkpoint
from kvbaton.cli.layout import lay_out, with_default_roles, worker_roles
from kvbaton.config.flags import add_flags, load, misspelt_variables, to_environment
from kvbaton.config.settings import KvStoreSettings, ModelSettings, ServeSettings
from kvbaton.errors import StartupError
from kvbaton.observability.request_dump import read_dump
from kvbaton.rpc.server import Mesh

CONFIG = {"model_type": "llama", "max_position_embeddings": 100, "rope_theta": 5e5}
# As the first release wrote it. Every later one must read it.
DUMP_V1 = """{"format":"kvbaton-requests","version":1}
{"time":1.5,"request_id":"a","token_ids":[1,2],"max_tokens":3,"temperature":0.5,"top_k":4,"top_p":1.0,"min_p":0.0,\
"seed":18446744073709551615,"repetition_penalty":1.0,"frequency_penalty":0.0,"presence_penalty":0.0,\
"stop_token_ids":[2],"min_tokens":0,"priority":-1,"cache_salt":"s"}
"""


def parse(*flags, **environment):
    parser = argparse.ArgumentParser()
    add_flags(parser, ServeSettings)
    return load(ServeSettings, parser.parse_args(flags), environment)


def test_a_flag_wins_over_a_variable_and_letter_case_is_no_matter():
    settings = parse("m", "--decode", "3", "--no-overlap", KVBATON_DECODE="2", KVBATON_TRANSPORT=" UCX\r\n")
    assert (settings.decode, settings.overlap, settings.transport) == (3, False, "ucx")


def test_settings_survive_the_way_to_a_child_process():
    settings = parse("a model", "--chat-template", " {{ x }}\n", "--no-checksums", "--trace-ratio", "0.25")
    assert parse(**to_environment(settings)) == settings


@pytest.mark.parametrize("value", ["nan", "inf", "-0.1", "1.1", "half"])
def test_a_number_out_of_range_is_refused_by_name(value):
    with pytest.raises(StartupError, match="KVBATON_TRACE_RATIO must be"):
        parse("m", KVBATON_TRACE_RATIO=value)


def test_a_size_for_the_disk_cache_needs_a_disk_cache():
    with pytest.raises(StartupError, match="--disk-cache-gib needs --disk-cache"):
        parse("m", "--disk-cache-gib", "5")
    assert parse("m", "--disk-cache-gib", "5", "--disk-cache", "/kv").disk_cache_gib == 5


def test_the_variables_that_kubernetes_makes_are_not_taken_for_typos():
    made = [
        "KVBATON_SERVICE_HOST",
        "KVBATON_SERVICE_PORT_GRPC",
        "KVBATON_PORT_8000_TCP",
        "KVBATON_SCHEDULER_PORT",
    ]
    assert misspelt_variables(dict.fromkeys(made, ""), ServeSettings) == []


@pytest.mark.parametrize(
    ("flags", "roles"),
    [
        ([], "prefill decode"),
        (["--unified", "2"], "unified unified"),
        (["--decode", "2"], "prefill decode decode"),
        (["--unified", "1", "--prefill", "1", "--decode", "0"], "prefill unified"),
    ],
)
def test_worker_counts(flags, roles):
    assert worker_roles(parse("m", *flags)) == roles.split()


@pytest.mark.parametrize(
    ("flags", "gpus", "roles"),
    [
        ("", 1, "unified"),
        ("--device cuda:1", 2, "unified"),
        ("", 2, "prefill decode"),
        ("", 0, "prefill decode"),
        ("--device cpu", 1, "prefill decode"),
        ("--prefill 1", 1, "prefill decode"),
        ("--device cuda:0 --prefill-tp 2 --decode-tp 2", 2, "prefill decode"),
    ],
)
def test_one_gpu_gets_one_worker_by_default(flags, gpus, roles):
    assert worker_roles(with_default_roles(parse("m", *flags.split()), True, [9000] * gpus)) == roles.split()


def test_workers_go_round_the_gpus_and_divide_a_shared_one_by_role():
    members = lay_out(parse("m", "--decode", "2", "--host", "0.0.0.0"), lambda host, port: 1, [8000, 9000])
    workers = [each.settings for each in members if each.service == "worker"]
    shares = [(each.device, each.device_workers, each.pool_share, each.device_memory_mib) for each in workers]
    assert shares == [("cuda:0", 2, 0.2, 8000), ("cuda:1", 1, 1.0, 9000), ("cuda:0", 2, 0.8, 8000)]
    assert [each.beside_prefill for each in workers] == [False, False, True]
    assert [each.name for each in members if each.settings.host != "127.0.0.1"] == ["tokenizer"]


@pytest.mark.parametrize(
    ("flags", "gpus", "expected"),
    [
        ("", [], [(3, 0), (6, 3)]),
        ("--prefill 2", [], [(2, 0), (2, 0), (6, 4)]),
        ("--decode 2", [], [(2, 0)] * 3),
        ("--threads 4", [], [(4, 0)] * 2),
        ("", [9000], [(3, 0)] * 2),
    ],
)
def test_a_lone_decode_worker_on_a_cpu_borrows_the_cores_of_prefill(flags, gpus, expected, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(6)))
    members = lay_out(parse("m", *flags.split()), lambda host, port: 1, gpus)
    workers = [each.settings for each in members if each.service == "worker"]
    assert [(each.threads, each.spare_threads) for each in workers] == expected


def test_ranks_take_neighbouring_gpus():
    def workers(flags, gpus):
        members = lay_out(parse("m", *flags.split()), lambda host, port: 1, gpus)
        found = [each.settings for each in members if each.service == "worker"]
        return [
            (each.device, each.tp, each.pp, each.device_workers, each.device_memory_mib) for each in found
        ]

    assert workers("--prefill-pp 2 --decode-tp 4", [9, 8, 7, 6, 9, 9]) == [
        ("cuda:0", 1, 2, 1, 8),
        ("cuda:2", 4, 1, 1, 6),
    ]
    assert workers("--prefill-tp 2 --decode-tp 2", [9, 8, 7]) == [("cuda:0", 2, 1, 2, 8)] * 2
    for flags, message in (
        ("--decode-tp 4", "4 ranks needs a GPU for each, and there are 2"),
        ("--decode-tp 2", "different sizes would share a GPU"),
        ("--unified 1 --decode-tp 2", "--decode-tp is 2, and there is no decode worker"),
    ):
        with pytest.raises(StartupError, match=message):
            workers(flags, [9, 9])


def test_a_service_beyond_loopback_needs_the_mesh_token():
    with pytest.raises(StartupError, match="--mesh-token is required"):
        Mesh(KvStoreSettings(host="0.0.0.0")).server()


def checkpoint(folder, config=CONFIG, encoding="utf-8", **settings):
    (folder / "config.json").write_text(json.dumps(config, indent=1), encoding=encoding, newline="\r\n")
    return open_checkpoint(ModelSettings(model=str(folder), **settings), weights=False)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_reads_the_same_however_it_was_saved(tmp_path, encoding):
    assert checkpoint(tmp_path, encoding=encoding).identity() == checkpoint(tmp_path).identity()


def test_an_overridden_rope_scaling_keeps_the_base_and_raises_the_limit(tmp_path):
    stretched = checkpoint(tmp_path, config_override='{"rope_scaling": {"type": "yarn", "factor": 4}}')
    assert stretched.config["rope_parameters"] == {"rope_theta": 5e5, "rope_type": "yarn", "factor": 4}
    assert stretched.context_length == 400
    assert stretched.identity() != checkpoint(tmp_path).identity()


def test_a_dump_of_format_version_1_opens(tmp_path):
    (tmp_path / "dump").write_text(DUMP_V1)
    (entry,) = read_dump(tmp_path / "dump")
    assert (entry.token_ids, entry.seed, entry.priority) == ([1, 2], 2**64 - 1, -1)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "not a dump"),
        (DUMP_V1.replace('"version":1', '"version":2'), "format version 2"),
        (DUMP_V1.replace('"max_tokens":3', '"max_tokens":"3"'), "line 2.*max_tokens"),
        (DUMP_V1 + "{broken\n", "line 3"),
    ],
)
def test_a_bad_dump_is_refused_with_the_cause(tmp_path, text, words):
    (tmp_path / "dump").write_text(text)
    with pytest.raises(StartupError, match=words):
        list(read_dump(tmp_path / "dump"))
