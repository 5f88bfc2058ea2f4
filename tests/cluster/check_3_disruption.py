import time

import pytest

from tests.cluster.cluster import CommandError, eventually
from tests.cluster.release import FAKE_GPU, NAME, revision

WORKERS = ("prefill", "decode")


def test_deleting_a_pod_of_each_kind_loses_no_stream(cluster, release):
    with release.under_load(3):
        name, pod = next(iter(cluster.pods("tokenizer").items()))
        with release.held_stream(pod["status"]["podIP"]):
            cluster.kubectl("delete", "pod", name, "--wait=false")
            eventually("the drain", lambda: "draining" in cluster.kubectl("logs", name))
        eventually("a new tokenizer", cluster.settled)

        with release.held_stream():  # on a decode pod, and those all go
            assert any(worker["running"] for worker in release.workers() if worker["role"] == "decode")
            cluster.kubectl("delete", "pod", *cluster.pods("decode"))
        eventually("a new decode", cluster.settled)

        with release.held_stream() as stream:
            for component in ("scheduler", "kvstore", "prefill", "scaler"):
                cluster.kubectl("delete", "pod", next(iter(cluster.pods(component))))
                eventually(f"a new {component}", cluster.settled)
                stream.goes_on()
    assert release.records() == ["kept"]


def test_replicas_are_still_found_after_an_api_server_outage(cluster, release):
    if not cluster.local:
        pytest.skip("stops the API server")
    with release.under_load(3):
        cluster.crash("kube-apiserver")
        time.sleep(2)
        with pytest.raises(CommandError):
            cluster.kubectl("get", "--raw=/readyz")
        eventually("the API server", lambda: cluster.kubectl("get", "--raw=/readyz"))
        old = cluster.pods("scheduler").keys() | cluster.pods("kvstore")
        cluster.kubectl("rollout", "restart", f"deployment/{NAME}-scheduler", f"deployment/{NAME}-kvstore")
        eventually("new replicas", lambda: old.isdisjoint(cluster.pods()) and cluster.settled())


def test_the_kv_store_moves_to_valkey_and_back(cluster, release):
    with release.under_load(3):
        release.upgrade({"records": {"valkey": {"enabled": True}}, "kvstore": {"replicas": 2}}, keep=False)
        eventually("two KV stores", cluster.settled)
        assert release.records("shared") == ["shared", "shared"]
        cluster.kubectl("delete", "pod", *cluster.pods("valkey"))
        eventually("the record", lambda: release.records() == ["shared", "shared"])
        release.upgrade({})
        eventually("one KV store", cluster.settled)
    assert release.records() == ["kept"]


def fingerprints(release, field):
    return [worker["fingerprint"][field] for worker in release.workers()]


def fill_the_node(cluster, release):
    release.upgrade({"worker": {"maxReplicas": 1}})
    eventually("one worker of each role", lambda: release.replicas(*WORKERS) == [1, 1] and cluster.settled())
    if cluster.local:
        cluster.offer(FAKE_GPU, 2)


def test_an_upgrade_of_every_service_passes_pending_pods(cluster, release):
    if not cluster.local:
        pytest.skip("needs a node that is out of GPUs")

    def phases():
        return sorted(pod["status"]["phase"] for role in WORKERS for pod in cluster.pods(role).values())

    fill_the_node(cluster, release)
    too_many = {"worker": {"replicas": 2, "maxReplicas": 2}}
    release.upgrade(too_many, wait=False)
    eventually("pending pods", lambda: phases() == ["Pending", "Pending", "Running", "Running"])
    old = cluster.pods().keys() - cluster.pods("jaeger")
    with release.under_load(3):
        release.upgrade(
            {"worker": {"settings": {"page-size": 32}}, "settings": {"trace-ratio": 0.5}}, wait=False
        )
        eventually("the old pods to go", lambda: old.isdisjoint(cluster.pods()), 600)
        eventually("two new workers", lambda: fingerprints(release, "page_size") == ["32", "32"])
        # This changes the field that the scaler has written.
        release.upgrade({"worker": {"replicas": 1, "maxReplicas": 1, "spareGpu": True}}, keep=False)
        release.upgrade({"worker": {"replicas": 1, "maxReplicas": 1}})
        eventually("the rollout", cluster.settled)
    assert release.records() == ["kept"]


def test_an_upgrade_to_another_model_with_no_spare_gpu_loses_no_stream(cluster, release):
    fill_the_node(cluster, release)
    (old,) = set(fingerprints(release, "config"))
    with release.under_load(3, revisions=(0, 1)):
        release.upgrade(revision(1))
        eventually("the rollout", cluster.settled, 600)
    assert [each != old for each in fingerprints(release, "config")] == [True, True]
    cluster.helm("test", NAME)


def test_uninstalling_leaves_only_the_metadata_store_and_the_keys(cluster, release):
    assert release.uninstall() == [f"{NAME}-records", f"{NAME}-keys"]
    eventually("every other object to go", lambda: not cluster.leftovers(), 60)
