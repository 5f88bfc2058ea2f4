"""The life of one release, in order: each check starts from where the last one ended."""

import json
import os
import secrets
import shutil
import subprocess
import time

import pytest
from huggingface_hub import snapshot_download

from tests.cluster.cluster import CHART, CommandError, eventually, run
from tests.cluster.models import text_answer
from tests.cluster.release import NAME

CARD = "example.com/card"  # stands in for a GPU, so that the node can run out of them
COST = "controller.kubernetes.io/pod-deletion-cost"
METRICS_API = "v1beta1.external.metrics.k8s.io"
STAGES = {
    "tokenizer": {"tokenize", "dispatch"},
    "scheduler": {"schedule"},
    "kvstore": {"room"},
    "prefill": {"prefill_bootstrap", "prefill_waiting", "prefill_forward", "prefill_transfer_kv_cache"},
    "decode": {"decode_bootstrap", "decode_transferred", "decode_waiting", "decode_forward"},
}
SCALED = ("prefill", "decode", "tokenizer")


def revision(number):
    return {"model": {"name": "tiny", "volume": {"configMap": {"name": f"revision-{number}"}}}}


def replicas(cluster):
    return [cluster.get(f"deployment/{NAME}-{each}")["spec"]["replicas"] for each in SCALED]


def deletion_costs(cluster):
    return [
        int(pod["metadata"].get("annotations", {}).get(COST, 0)) for pod in cluster.pods("decode").values()
    ]


def restarts(cluster):
    pods = cluster.pods().values()
    return sum(each["restartCount"] for pod in pods for each in pod["status"].get("containerStatuses", []))


def test_install_answers_as_transformers_does(cluster, release, revisions):
    cards = {"worker": {"resources": {"limits": {CARD: 1}}}} if cluster.local else {}
    if cluster.local:
        cluster.offer(CARD, 4)
    release.install(revision(0) | cards)
    cluster.helm("test", NAME)
    prompt = "w5 w17 w300 w42 w99"
    expected = text_answer(next(iter(revisions)), prompt, 24)
    assert len(expected.split()) == 24
    assert release.ask("tiny", prompt, 24) == dict.fromkeys(["openai", "grpc", "grpcurl"], expected)
    assert restarts(cluster) == 0
    restricted = ["namespace", cluster.namespace, "pod-security.kubernetes.io/enforce=restricted"]
    cluster.kubectl("label", *restricted, "--overwrite", "--dry-run=server", "--warnings-as-errors")


def test_one_trace_has_every_stage_of_all_five_services(cluster, release, output, tmp_path):
    trace_id = secrets.token_hex(16)
    body = json.dumps({"token_ids": list(range(3, 303)), "max_tokens": 8, "ignore_eos": True})
    call = 'grpcurl -plaintext -H "authorization: Bearer $KVBATON_API_KEY" -rpc-header "$0" -d "$1" "$2" "$3"'
    parent = f"traceparent: 00-{trace_id}-{'1' * 16}-01"
    release.in_client("sh", "-c", call, parent, body, f"{NAME}:50051", "kvbaton.v1.Inference/Generate")
    api = f"/api/v1/namespaces/{cluster.namespace}/services/{NAME}-jaeger:ui/proxy/api/traces/{trace_id}"
    wanted = {(f"kvbaton-{service}", stage) for service, stages in STAGES.items() for stage in stages}

    def whole_trace():
        (trace,) = json.loads(cluster.kubectl("get", f"--raw={api}"))["data"]
        spans = trace["spans"]
        found = {
            (trace["processes"][each["processID"]]["serviceName"], each["operationName"]) for each in spans
        }
        return found > wanted and spans  # the one more is the root

    spans = eventually("every span", whole_trace, 60)
    ids = {each["spanID"] for each in spans}
    assert [each["references"][0]["spanID"] in ids for each in spans].count(False) == 1

    forward = cluster.kubectl_command("port-forward", f"service/{NAME}-jaeger", ":16686")
    with subprocess.Popen(forward, stdout=subprocess.PIPE, text=True) as tunnel:
        try:
            address = tunnel.stdout.readline().split()[2]
            page = run(
                *(
                    *cluster.enter,
                    "chromium",
                    "--headless",
                    "--disable-gpu",
                    "--disable-background-networking",
                ),
                *(["--no-sandbox"] if os.geteuid() == 0 else []),
                *(f"--user-data-dir={tmp_path}", "--window-size=1400,640", "--virtual-time-budget=15000"),
                *(f"--screenshot={output}/trace.png", "--dump-dom", f"http://{address}/trace/{trace_id}"),
            )
        finally:
            tunnel.terminate()
    assert "prefill_transfer_kv_cache" in page


def test_the_metrics_api_is_only_for_the_api_server_and_one_release(cluster, release):
    path = f"/apis/external.metrics.k8s.io/v1beta1/namespaces/{cluster.namespace}/kvbaton_demand_open_streams"
    answer = eventually("the metrics API", lambda: cluster.kubectl("get", f"--raw={path}"))
    assert json.loads(answer)["items"][0]["metricLabels"] == {"release": NAME}
    direct = "import ssl, sys, urllib.request as u; u.urlopen(sys.argv[1], context=ssl._create_unverified_context())"
    with pytest.raises(CommandError, match=r"CERTIFICATE_REQUIRED|RemoteDisconnected|ConnectionReset|EOF"):
        release.in_client("python", "-c", direct, f"https://{NAME}-scaler:8443{path}")
    with pytest.raises(CommandError, match=f"only one APIService {METRICS_API}.*{NAME}-scaler"):
        cluster.helm("install", "second", CHART, "--dry-run=server")


def test_the_hpas_add_pods_that_get_work_and_take_them_away(cluster, release):
    before = cluster.pods()
    assert replicas(cluster) == [1, 1, 2]
    with release.under_load(14):
        eventually("more pods", lambda: replicas(cluster) == [2, 2, 3] and cluster.settled(), 400)
        for role, metric in zip(SCALED, ["computed_tokens", "transfer_bytes", "requests"], strict=True):
            (new,) = cluster.pods(role).keys() - before
            eventually(f"work for {new}", lambda: release.metric(new, f"kvbaton_{metric}_total"))  # noqa: B023
        eventually("deletion costs", lambda: min(deletion_costs(cluster)) > 0, 60)

        secrets_before = cluster.get(f"secret/{NAME}-keys", f"secret/{NAME}-scaler")["items"]
        release.upgrade({"service": {"annotations": {"upgraded": "once"}}})
        assert replicas(cluster) == [2, 2, 3]
        secrets_after = cluster.get(f"secret/{NAME}-keys", f"secret/{NAME}-scaler")["items"]
        assert [each["data"] for each in secrets_after] == [each["data"] for each in secrets_before]

        release.set_streams(2)
        eventually("fewer pods", lambda: replicas(cluster) == [1, 1, 2] and cluster.settled(), 400)
    assert restarts(cluster) == 0


def test_deleting_a_pod_of_each_kind_loses_no_stream(cluster, release):
    with release.under_load(3):
        for component in ("tokenizer", "scheduler", "kvstore", "prefill", "decode", "scaler"):
            cluster.kubectl("delete", "pod", next(iter(cluster.pods(component))))
            eventually(f"a new {component}", cluster.settled)
    assert restarts(cluster) == 0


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
    assert restarts(cluster) == 0


@pytest.mark.parametrize(
    ("values", "revisions_seen", "field"),
    [({"worker": {"settings": {"page-size": 32}}}, (0,), "page_size"), (revision(1), (0, 1), "config")],
    ids=["kv-layout", "model"],
)
def test_an_upgrade_with_no_spare_gpu_loses_no_stream(cluster, release, values, revisions_seen, field):
    release.upgrade({"worker": {"maxReplicas": 1}})
    eventually("one worker of each role", lambda: replicas(cluster)[:2] == [1, 1] and cluster.settled())
    if cluster.local:
        cluster.offer(CARD, 2)
    (old,) = {worker["fingerprint"][field] for worker in release.workers()}
    with release.under_load(3, revisions_seen):
        release.upgrade(values)
        eventually("the rollout", cluster.settled, 600)
    assert [worker["fingerprint"][field] != old for worker in release.workers()] == [True, True]
    cluster.helm("test", NAME)
    assert restarts(cluster) == 0


def test_uninstalling_leaves_nothing(cluster, release):
    release.uninstall()
    kinds = "all,secrets,roles,rolebindings,serviceaccounts,networkpolicies,poddisruptionbudgets"
    kinds += ",clusterroles,clusterrolebindings,apiservices"
    assert (
        cluster.get(kinds, "--all-namespaces", f"--selector=app.kubernetes.io/instance={NAME}")["items"] == []
    )


def test_a_pair_serves_a_hub_model_from_the_cache(cluster, release):
    if not cluster.local:
        pytest.skip("puts the model on the node")
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    snapshot = snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    repository = os.path.dirname(os.path.dirname(snapshot))
    shutil.copytree(repository, cluster.state / "hub/huggingface/hub" / os.path.basename(repository))
    run("chown", "--recursive", "10001", cluster.state / "hub")
    release.install(
        {
            "layout": "pair",
            "cache": {"hostPath": {"path": str(cluster.state / "hub")}},
            "env": [{"name": "HF_HUB_OFFLINE", "value": "1"}],
        }
    )
    cluster.helm("test", NAME)
    prompt = "The capital of France is"
    assert set(release.ask(model, prompt, 16).values()) == {text_answer(model, prompt, 16)}

    # cma is to host memory what cuda_ipc is to GPUs. The default seccomp profile of containerd 1.6 forbids it.
    unconfined = {
        "spec": {"template": {"spec": {"securityContext": {"seccompProfile": {"type": "Unconfined"}}}}}
    }
    cluster.kubectl("patch", f"deployment/{NAME}-pair", f"--patch={json.dumps(unconfined)}")
    eventually("the new pair", cluster.settled)
    assert [worker["transport"] for worker in release.workers()] == ["cma", "cma"]
    release.uninstall()


def test_a_unified_worker_with_rdma_has_ipc_lock_and_is_not_root(cluster, release):
    if not cluster.local:
        pytest.skip("makes up a resource")
    cluster.offer("rdma/test", 1)
    values = {
        "layout": "unified",
        "worker": {"rdma": {"resource": "rdma/test"}},
        "autoscaling": {"mode": "none"},
    }
    release.install(revision(0) | values)
    cluster.helm("test", NAME)
    (worker,) = release.workers()
    status = cluster.kubectl("exec", worker["id"], "--", "cat", f"/proc/{worker['pid']}/status")
    assert "Uid:\t10001" in status
    assert f"CapEff:\t{1 << 14:016x}" in status
