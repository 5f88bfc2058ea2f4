"""Workers of two pods each, with mutual TLS, and with their autoscaler's metrics from another namespace."""

import pytest

from tests.cluster.cluster import eventually, run
from tests.cluster.release import SMALL, revision


@pytest.fixture(scope="module")
def groups(cluster, new_release):
    return new_release("kvbaton-groups", cluster.other_namespace)


def sizes(groups):
    return groups.replicas("unified", "unified-n1", kind="statefulset")


def restart_counts(groups):
    pods = groups.cluster.pods("unified").items()
    return {
        name.removeprefix(f"{groups.name}-"): pod["status"]["containerStatuses"][0]["restartCount"]
        for name, pod in pods
    }


def test_groups_start_and_scale_as_one(cluster, release, groups, tmp_path):
    # This release is only here to be the cluster's metrics API.
    idle = {"layout": "unified", "worker": {"replicas": 0}, "autoscaling": {"idleSeconds": 1}}
    release.install(revision(0) | SMALL | idle)
    key, certificate = tmp_path / "tls.key", tmp_path / "tls.crt"
    request = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=kvbaton"
    run(*request.split(), "-addext", "subjectAltName=DNS:kvbaton", "-keyout", key, "-out", certificate)
    files = [f"--from-file={each}" for each in (key, certificate, f"ca.crt={certificate}")]
    groups.cluster.kubectl("create", "secret", "generic", "mesh-tls", *files)
    values = {
        "layout": "unified",
        "worker": {"nodes": 2, "ranks": {"tp": 2}},
        "keys": {"meshTlsSecret": "mesh-tls"},
        "autoscaling": {"scaleDownSeconds": 3600},
    }
    groups.install(revision(0) | SMALL | values)
    assert "generated 8 tokens" in groups.cluster.helm("test", groups.name, "--logs")
    assert sizes(groups) == [1, 1]
    with groups.under_load(10):
        eventually("two groups", lambda: sizes(groups) == [2, 2], 300)
        groups.set_streams(1)
        eventually("both to be ready", groups.cluster.settled, 300)
    assert len(groups.workers()) == 2
    assert (
        cluster.get("apiservice/v1beta1.external.metrics.k8s.io")["spec"]["service"]["namespace"]
        == cluster.namespace
    )
    release.uninstall()


def test_a_group_fails_as_one_and_its_stream_goes_on(groups):
    with groups.held_stream():
        (busy,) = (worker["id"] for worker in groups.workers() if worker["running"])
        index = busy.rpartition("-")[2]
        # Every process of the other pod, but for its first and this one.
        groups.cluster.kubectl("exec", f"{groups.name}-unified-n1-{index}", "--", "sh", "-c", "kill -KILL -1")
        expected = {
            name: int(name.endswith(index))
            for name in ("unified-0", "unified-1", "unified-n1-0", "unified-n1-1")
        }
        eventually("both of its pods to restart", lambda: restart_counts(groups) == expected)
    eventually("the group", groups.cluster.settled)


def test_groups_roll_one_at_a_time(groups):
    def identities():
        return {pod["metadata"]["uid"] for pod in groups.cluster.pods("unified").values()}

    old = identities()
    with groups.under_load(1):
        groups.upgrade({"worker": {"settings": {"max-running": 5}}}, wait=False)
        eventually("the rollout", lambda: old.isdisjoint(identities()) and groups.cluster.settled(), 500)
    assert not any(restart_counts(groups).values())
    groups.uninstall()
    eventually("every object to go", lambda: not groups.cluster.leftovers(), 60)
