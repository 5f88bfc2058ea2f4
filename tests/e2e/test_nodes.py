"""Workers whose ranks are in two network namespaces."""

import os
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvbaton import trainer
from kvbaton.client import request
from kvbaton.errors import RequestError
from testing.oracle import greedy, likeliest
from testing.served import metrics, wait_until
from tests.e2e.namespaces import IPV4, IPV6
from tests.e2e.nodes import cluster_of
from tests.e2e.probes import alive
from tests.mesh.test_adapters import by_peft
from tests.mesh.test_families import check
from tests.mesh.test_ranks import SCORED
from tests.mesh.test_requests import GREEDY, PROMPT
from tests.rpc.certificates import issue, mount
from tests.worker.distributed.test_partition import FAMILIES
from tests.worker.runner.driving import random_tokens

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


@pytest.mark.parametrize(
    ("family", "prefill", "decode", "addresses", "transport"),
    [
        ("gemma3", "--pp 2", "--tp 2", IPV4, "ucx"),
        ("deepseek_v3", "--tp 2 --pp 2", "--dp 2", IPV6, "ucx"),
        ("qwen3_moe", "--dp 2", "--tp 2", IPV4, "grpc"),
    ],
    ids=["pp to tp", "tp and pp to experts, by IPv6", "experts to tp, by gRPC"],
)
def test_a_model_over_two_nodes_equals_transformers(tmp_path, family, prefill, decode, addresses, transport):
    model, flags = FAMILIES[family](tmp_path / "model"), ("--transport", transport, "--chunk-tokens", 37)
    with cluster_of(tmp_path / "model", tmp_path, addresses, KVBATON_PEER_TIMEOUT="15") as cluster:
        nodes = cluster.group("p", *prefill.split(), *flags) + cluster.group("d", *decode.split(), *flags)
        cluster.wait_for("p", "d")
        prompts, sent = (
            [random_tokens(length, length) for length in (1, 16, 45, 150)],
            cluster.net.bytes_sent(1),
        )
        ranks = [{"data_parallel_rank": at % 2} if "--dp" in decode else {} for at in range(4)]
        answers = cluster.client.generate_batch(
            request(prompt, max_tokens=9, **rank, **SCORED)
            for prompt, rank in zip(prompts, ranks, strict=True)
        )
        for prompt, answer in zip(prompts, answers, strict=True):
            check(model, prompt, answer)
        worker = cluster.workers()["d"]
        assert worker.pages_received and worker.transport == ("tcp" if transport == "ucx" else "grpc")
        assert worker.effective["ranks"].endswith("on 2 nodes") and cluster.net.bytes_sent(1) > sent
        assert metrics(cluster.url)["kvbaton_failovers_total"] == 0
        assert [list(each.ranks) for each in nodes[2:]] == [[0], [1]]


def test_a_node_that_differs_is_refused_and_the_leader_waits_for_the_right_one(tiny, checkpoints, tmp_path):
    with cluster_of(tiny, tmp_path) as cluster:
        leader = cluster.node("u", 0, "--tp", 2)
        for flags, model, reason in (
            (["--mesh-token", "another"], tiny, "refuses this node: wrong --mesh-token"),
            (["--page-size", 32], tiny, "--page-size is 32 there and 16 on node 0"),
            ([], checkpoints / "text", "the digest of the model's config is"),
        ):
            wrong = cluster.node("u", 1, "--tp", 2, *flags, model=model)
            assert wrong.exit_code() == 1 and reason in wrong.log
        assert "its nodes are at" not in leader.log
        follower = cluster.node("u", 1, "--tp", 2, model=shutil.copytree(tiny, tmp_path / "another path"))
        cluster.wait_for("u")
        for node, address in enumerate(IPV4):  # gloo and the store
            rank = (leader, follower)[node].ranks[node]
            ports = [
                line for line in cluster.net.run(node, "ss", "-Hltnp").splitlines() if f"pid={rank}," in line
            ]
            assert ports and {line.split()[3].rpartition(":")[0] for line in ports} == {address}

        # One value, which the sample that a node first shows does not cover.
        leader.process.terminate()
        assert [leader.exit_code(), follower.exit_code()] == [0, 0]
        tensors = load_file(path := tmp_path / "another path" / "model.safetensors")
        tensors["model.embed_tokens.weight"][-1, -1] += 1
        save_file(tensors, path)
        for node in (leader, follower):
            node.start()
        for node in (leader, follower):
            assert (
                node.exit_code() == 1
                and "node 1 differs from the leader: the digest of the weights" in node.log
            )

        for node in (leader, follower):
            node.start()
        leader.logs("its nodes are at")
        follower.process.kill()  # before the ranks have loaded
        assert leader.exit_code() == 1 and "node 1" in leader.log.splitlines()[-1]


def test_each_node_finds_adapters_and_weights_in_its_own_files(checkpoints, tmp_path):
    """Over mutual TLS. The nodes have a mount namespace each, so a folder can differ between them."""
    tls = {
        f"KVBATON_{name.upper()}": path
        for name, path in mount(tmp_path / "tls", issue(tmp_path, "ca")).items()
    }
    files, commit = tmp_path / "files", "c0" * 20
    for node in (0, 1):
        repository = tmp_path / f"cache {node}" / "models--owner--a"
        shutil.copytree(checkpoints / "a", repository / "snapshots" / commit)
    for name, copy in {"b": "differs", "a": "lacking", "retrained": "retrained"}.items():
        shutil.copytree(checkpoints / name, files / copy)
    shutil.copytree(checkpoints / "a", tmp_path / "others" / "differs")
    shutil.copytree(checkpoints / "retrained", tmp_path / "others" / "retrained")

    variables = {
        "KVBATON_LOAD_ROOTS": f"{files},hf://owner",
        "HF_HUB_CACHE": str(tmp_path / "cache 0"),
        "HF_HUB_OFFLINE": "1",
    }
    with cluster_of(checkpoints / "text", tmp_path, **variables, **tls) as cluster:
        cluster.net.run(1, "mount", "--bind", tmp_path / "others", files)
        for node in (1, 0):
            cluster.environment["HF_HUB_CACHE"] = str(tmp_path / f"cache {node}")
            cluster.node("u", node, "--tp", 2, "--max-adapters", 2)
        cluster.wait_for("u")
        client = cluster.client

        def says(**options):
            return list(client.generate(PROMPT, max_tokens=8, **options, **GREEDY).token_ids)

        client.load_adapter("a", f"hf://owner/a@{commit}")
        assert says(model="a") == by_peft(checkpoints, "a", 8)
        for name, reason in (("lacking", r"is no folder \(on node 1\)"), ("differs", "differ between nodes")):
            with pytest.raises(RequestError, match=reason):
                client.load_adapter(name, files / name)

        client.load_weights(files / "retrained", version="1")
        assert says() == greedy(str(checkpoints / "retrained"), PROMPT, 8)
        tensors, name = load_file(checkpoints / "text" / "model.safetensors"), "lm_head.weight"
        trainer.send_weights(client, tensors, version="2")
        assert torch.equal(trainer.read_weight(client, name), tensors[name])
        client.release_memory()
        client.resume_memory()
        assert says() == greedy(str(checkpoints / "text"), PROMPT, 8)


@pytest.fixture(scope="module")
def serving(tiny, tmp_path_factory):
    with cluster_of(tiny, tmp_path_factory.mktemp("logs")) as cluster:
        cluster.worker("p")
        yield cluster, cluster.group("d", "--tp", 2)


def stream_through(cluster, event):
    """Two streams that the group decodes give the right tokens, although this happens on their way."""
    cluster.wait_for("p", "d")
    prompts = [[5, 6, 7], [5, 6, 8]]
    streams = [
        cluster.client.stream(each, max_tokens=600, temperature=0, ignore_eos=True) for each in prompts
    ]
    tokens = [[token for _ in range(3) for token in next(chunks).token_ids] for chunks in streams]
    assert cluster.workers()["d"].running == 2
    event()
    for prompt, got, chunks in zip(prompts, tokens, streams, strict=True):
        got += [token for chunk in chunks for token in chunk.token_ids]
        assert len(got) == 600 and got == likeliest(cluster.model, prompt, got)


def restart(cluster, nodes):
    """The follower starts first, so it has to wait."""
    wait_until(lambda: not any(alive(pid) for node in nodes for pid in node.ranks.values()), 20)
    cluster.wait_for("p")
    nodes[1].start()
    nodes[1].logs("waiting for the leader")
    assert nodes[1].health() == (True, False)
    nodes[0].start()
    cluster.wait_for("p", "d")
    wait_until(lambda: nodes[1].health() == (True, True))
    answer = cluster.client.generate([9, 8, 7], max_tokens=20, temperature=0, ignore_eos=True)
    assert list(answer.token_ids) == likeliest(cluster.model, [9, 8, 7], list(answer.token_ids))
    assert cluster.workers()["d"].pages_received


@pytest.mark.parametrize(
    "fault",
    [
        "rank 0 dies",
        "rank 1 dies",
        "rank 1 freezes",
        "node 1 dies",
        "node 1 freezes",
        "node 0 freezes",
        "link 1 breaks",
    ],
)
def test_a_fault_ends_every_node_and_no_stream_and_the_group_starts_again(serving, fault):
    (cluster, nodes), (part, number, what) = serving, fault.split()
    cluster.wait_for("p", "d")
    node, before = nodes[int(number)], metrics(cluster.url)["kvbaton_failovers_total"]
    pid = node.ranks[int(number)] if part == "rank" else node.process.pid
    if part == "link":
        stream_through(cluster, lambda: cluster.net.ip(1, "link set wire down"))
    else:
        stream_through(cluster, lambda: os.kill(pid, signal.SIGKILL if what == "dies" else signal.SIGSTOP))
    assert metrics(cluster.url)["kvbaton_failovers_total"] > before
    assert nodes[1 - int(number)].exit_code()
    node.process.send_signal(signal.SIGCONT)
    assert node.exit_code()
    cluster.net.ip(1, "link set wire up")
    restart(cluster, nodes)


@pytest.mark.parametrize("told", [[0], [1], [1, 0]], ids=str)
def test_sigterm_to_any_node_drains_the_group(serving, told):
    cluster, nodes = serving
    cluster.wait_for("p", "d")
    before = metrics(cluster.url)["kvbaton_failovers_total"]
    stream_through(cluster, lambda: [nodes[each].process.terminate() for each in told])
    assert [node.exit_code() for node in nodes] == [0, 0]
    assert metrics(cluster.url)["kvbaton_failovers_total"] == before
    restart(cluster, nodes)
