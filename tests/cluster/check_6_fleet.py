"""A release from the last release's chart, and a second one beside it."""

import json
import os

import pytest

from tests.cluster import images as builder
from tests.cluster.cluster import CHART, CommandError, eventually, run
from tests.cluster.models import wrong_tokens
from tests.cluster.release import NAME, SMALL, revision

METRICS_API = "apiservice/v1beta1.external.metrics.k8s.io"
ASK_SCHEDULER = """
import grpc, sys
from kvbaton.v1 import scheduler_pb2 as pb, scheduler_pb2_grpc
stub = scheduler_pb2_grpc.SchedulerStub(grpc.insecure_channel(sys.argv[1]))
stub.ListMembers(pb.ListMembersRequest(), metadata=[("kvbaton-mesh-token", sys.argv[2])])
"""
FIXED = {"worker": {"maxReplicas": 1}}


@pytest.fixture(scope="module")
def second(new_release):
    return new_release("kvbaton-second")


def provider(cluster):
    return cluster.get(METRICS_API)["spec"]["service"]["name"]


def test_an_upgrade_from_the_last_release_keeps_sessions_and_keys(
    cluster, release, images, output, revisions
):
    release.uninstall()
    if os.environ.get("CLUSTER_IPV6"):
        release.install(revision(0) | SMALL | FIXED)  # for the checks that follow
        pytest.skip("the last release needs IPv4")
    tree, released = builder.build_released(output, images)
    for image in released.values():
        cluster.load(image)
    release.install(revision(0) | SMALL | FIXED, chart=tree / "helm/kvbaton", images=released)

    def turn(prompt, *session):
        return json.loads(release.in_client("python", "/tools/turn.py", NAME, json.dumps(prompt), *session))

    first, then = list(range(3, 60)), list(range(100, 120))
    session, _, answer = turn(first)
    keys, old = release.keys(), cluster.pods().keys()
    with release.under_load(2):
        release.upgrade({})
        eventually("the rollout", lambda: old.isdisjoint(cluster.pods()) and cluster.settled(), 400)
    assert release.keys() == keys
    _, prompt_tokens, next_answer = turn(then, session)
    assert (prompt_tokens, len(next_answer)) == (len(first + answer + then), 16)
    assert not wrong_tokens(next(iter(revisions.values())), first + answer + then, next_answer)
    assert eventually("the metrics API", lambda: provider(cluster)) == f"{NAME}-scaler"


def test_the_mesh_token_is_rotated_under_load(cluster, release):
    def ask_with(token):
        release.in_client("python", "-c", ASK_SCHEDULER, f"{NAME}-scheduler:50051", token)

    old, pods = release.keys()["mesh-token"], cluster.pods().keys()
    ask_with(old)
    with release.under_load(3), release.held_stream():
        run(
            *cluster.enter,
            CHART.parent / "rotate-mesh-token.sh",
            NAME,
            f"{NAME}-keys",
            *cluster.kubectl_flags,
        )
    assert cluster.pods().keys() == pods
    with pytest.raises(CommandError, match="UNAUTHENTICATED"):
        ask_with(old)
    ask_with(new := release.keys()["mesh-token"])
    release.upgrade({})
    assert release.keys()["mesh-token"] == new
    assert "wrong or missing --mesh-token" not in cluster.kubectl("logs", cluster.selector, "--tail=-1")


def test_a_second_release_in_the_namespace_is_scaled_by_its_own_load(cluster, release, second):
    cluster.kubectl(
        "create", "secret", "generic", "tenants", "--from-literal=tenants.yaml=tenants: {a: {keys: [k1]}}"
    )
    values = revision(0) | SMALL | {"layout": "unified", "keys": {"tenantsSecret": "tenants"}}
    values["model"]["servedNames"] = ["second", "alias"]
    second.install(values)
    assert provider(cluster) == f"{NAME}-scaler"
    assert [len(each.workers()) for each in (release, second)] == [2, 1]
    with second.under_load(10):
        eventually("a second worker", lambda: second.replicas("unified") == [2], 300)


def test_a_tenant_s_key_changes_with_its_secret(cluster, second):
    def ask_with(key, model):
        return second.in_client(
            "env", f"KVBATON_API_KEY={key}", "python", "/tools/ask.py", second.name, model, "w5", 4
        )

    before = ask_with("k1", "second")
    changed = {"stringData": {"tenants.yaml": "tenants: {a: {keys: [k2]}}"}}
    cluster.kubectl("patch", "secret/tenants", f"--patch={json.dumps(changed)}")
    pods = second.cluster.pods("tokenizer").keys()
    cluster.kubectl("annotate", "pods", *pods, "changed=now")  # or the kubelet takes a minute
    assert eventually("the new key", lambda: ask_with("k2", "alias")) == before
    with pytest.raises(CommandError, match="401"):
        ask_with("k1", "second")
    assert second.cluster.pods("tokenizer").keys() == pods


def test_the_second_release_is_still_scaled_when_the_first_is_uninstalled(cluster, release, second):
    eventually("one worker", lambda: second.replicas("unified") == [1])
    assert release.uninstall() == [f"{NAME}-records", f"{NAME}-keys"]
    eventually("the takeover", lambda: provider(cluster) == f"{second.name}-scaler", 60)
    with second.under_load(10):
        eventually("a second worker", lambda: second.replicas("unified") == [2], 300)


def test_the_last_uninstall_leaves_nothing_cluster_wide(cluster, second):
    assert second.uninstall() == [f"{second.name}-records", f"{second.name}-keys"]
    eventually(
        "every other object to go", lambda: not (cluster.leftovers() or second.cluster.leftovers()), 60
    )
