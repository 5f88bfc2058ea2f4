from contextlib import ExitStack

from tests.cluster.cluster import eventually
from tests.cluster.release import NAME

COST = "controller.kubernetes.io/pod-deletion-cost"
SCALED = ("prefill", "decode", "tokenizer")


def deletion_costs(cluster):
    pods = cluster.pods("decode").items()
    return {name: int(pod["metadata"].get("annotations", {}).get(COST, 0)) for name, pod in pods}


def test_the_hpas_add_pods_that_get_work_and_take_them_away(cluster, release):
    before = cluster.pods()
    assert release.replicas(*SCALED) == [1, 1, 2]
    with release.under_load(14):
        eventually("more pods", lambda: release.replicas(*SCALED) == [2, 2, 3] and cluster.settled(), 400)
        for role, metric in zip(SCALED, ["computed_tokens", "transfer_bytes", "requests"], strict=True):
            (new,) = cluster.pods(role).keys() - before
            eventually(f"work for {new}", lambda: release.metric(new, f"kvbaton_{metric}_total"))  # noqa: B023
        eventually("deletion costs", lambda: min(deletion_costs(cluster).values()) > 0, 60)

        secrets_before = cluster.get(f"secret/{NAME}-keys", f"secret/{NAME}-metrics-api")["items"]
        release.upgrade({"service": {"annotations": {"upgraded": "once"}}})
        assert release.replicas(*SCALED) == [2, 2, 3]
        secrets_after = cluster.get(f"secret/{NAME}-keys", f"secret/{NAME}-metrics-api")["items"]
        assert [each["data"] for each in secrets_after] == [each["data"] for each in secrets_before]

        release.set_streams(2)
        eventually("fewer pods", lambda: release.replicas(*SCALED) == [1, 1, 2] and cluster.settled(), 400)


def test_scaling_down_takes_the_cheapest_pod_and_moves_its_stream(cluster, release):
    def busy():
        return {
            worker["id"] for worker in release.workers() if worker["role"] == "decode" and worker["running"]
        }

    def migrations():
        return sum(release.metric(pod, "kvbaton_migrations_total") for pod in cluster.pods("tokenizer"))

    (older,) = cluster.pods("decode")
    one_prefill = {"prefill": {"maxReplicas": 1}}
    release.upgrade(one_prefill | {"decode": {"replicas": 2}}, keep=False)
    eventually("a second decode pod", lambda: release.replicas("decode") == [2] and cluster.settled())
    (newer,) = cluster.pods("decode").keys() - {older}

    # Left to itself, Kubernetes would take the newer pod. So that one gets the long prompt.
    with ExitStack() as streams:
        with ExitStack() as first:
            first.enter_context(release.held_stream())
            if eventually("a busy worker", busy) == {older}:
                streams.push(first.pop_all())
            else:
                streams.enter_context(release.held_stream())
        eventually("work on the older pod alone", lambda: busy() == {older}, 60)
        streams.enter_context(release.held_stream(prompt_tokens=12_000))
        eventually("work on both", lambda: busy() == {older, newer}, 60)
        eventually("the costs", lambda: 0 < (costs := deletion_costs(cluster))[older] < costs[newer], 60)
        before = migrations()
        release.upgrade(one_prefill, keep=False, wait=False)
        eventually("one decode pod", lambda: len(cluster.pods("decode")) == 1)
        assert cluster.pods("decode").keys() == {newer}
    eventually("the migration to be counted, as its stream ends", lambda: migrations() == before + 1, 30)
