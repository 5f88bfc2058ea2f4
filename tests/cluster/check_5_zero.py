import time

from tests.cluster.cluster import eventually
from tests.cluster.models import text_answer
from tests.cluster.release import NAME, revision

WORKERS = ("prefill", "decode")
VALUES = {
    "records": {"volume": {"emptyDir": {"sizeLimit": "100Mi"}}},
    "targets": {"ttftMs": 120_000, "tpotMs": 1000},  # loose enough for a crowded node to refuse nothing
    "scheduler": {"settings": {"handoff": "auto"}},
    "worker": {"replicas": 0},
    "autoscaling": {"idleSeconds": 10, "targets": {"promptTokens": 8192, "waitingRequests": 16}},
}


def await_zero(cluster, release):
    eventually("no worker pod", lambda: release.replicas(*WORKERS) == [0, 0] and cluster.settled())


def test_idle_workers_stop_and_a_request_wakes_them(cluster, release, revisions):
    release.uninstall()
    release.install(revision(0) | VALUES)
    await_zero(cluster, release)
    # The new API servers and scaler have never seen a worker.
    release.upgrade({"settings": {"trace-ratio": 0.5}})
    eventually("the rollout", cluster.settled)
    assert release.replicas(*WORKERS) == [0, 0]

    prompt, began = "w5 w17 w300 w42 w99", time.monotonic()
    answers = release.ask("tiny", prompt, 24)
    print(f"answered from zero in {time.monotonic() - began:.0f} s")
    assert set(answers.values()) == {text_answer(next(iter(revisions)), prompt, 24)}


def test_the_hpas_take_over_by_the_targets_and_the_workers_stop_again(cluster, release):
    with release.under_load(14):
        eventually("more pods", lambda: release.replicas(*WORKERS) == [2, 2] and cluster.settled(), 400)
    assert sum(release.metric(pod, "kvbaton_target_requests_total") for pod in cluster.pods("tokenizer"))
    await_zero(cluster, release)


def test_helm_test_wakes_the_workers_and_so_does_a_minimum_of_one(cluster, release):
    assert "generated 8 tokens" in cluster.helm("test", NAME, "--logs")
    eventually("the step to zero", lambda: release.replicas(*WORKERS) == [0, 0])
    release.upgrade({"worker": {"replicas": 1}, "autoscaling": {"idleSeconds": 900}})
    eventually("the workers", lambda: release.replicas(*WORKERS) == [1, 1] and cluster.settled())
