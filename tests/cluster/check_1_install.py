import json
import os
import secrets
import subprocess
import sys

import pytest

from tests.cluster.cluster import CHART, CommandError, eventually, run
from tests.cluster.models import text_answer
from tests.cluster.release import FAKE_GPU, NAME, revision

STAGES = {
    "tokenizer": {"tokenize", "dispatch"},
    "scheduler": {"schedule"},
    "kvstore": {"room"},
    "prefill": {"prefill_bootstrap", "prefill_waiting", "prefill_forward", "prefill_transfer_kv_cache"},
    "decode": {"decode_bootstrap", "decode_transferred", "decode_waiting", "decode_forward"},
}
FETCH = "import sys, urllib.request as u; print(u.build_opener(u.ProxyHandler({})).open(sys.argv[1]).read().decode())"


def test_a_cluster_with_no_default_storage_is_refused(cluster):
    if not cluster.local:
        pytest.skip("needs a cluster with no StorageClass")
    with pytest.raises(CommandError, match=r"no default StorageClass.*records\.volume"):
        cluster.helm("install", NAME, CHART)
    cluster.helm("install", NAME, CHART, "--dry-run=server", "--set-json=records.volume.emptyDir={}")


def test_the_api_server_takes_a_release_that_is_named_after_a_model(cluster):
    rendered = cluster.helm("template", "8b-llama-3.1", CHART, "--set=autoscaling.mode=none")
    cluster.kubectl("create", "--dry-run=server", "--filename=-", stdin=rendered)


def test_install_answers_as_transformers_does(cluster, release, revisions):
    gpus = {"worker": {"resources": {"limits": {FAKE_GPU: 1}}}} if cluster.local else {}
    if cluster.local:
        cluster.offer(FAKE_GPU, 4)
    release.install(revision(0) | gpus)
    assert "generated 8 tokens" in cluster.helm("test", NAME, "--logs")
    assert release.records("kept") == ["kept"]
    prompt = "w5 w17 w300 w42 w99"
    expected = text_answer(next(iter(revisions)), prompt, 24)
    assert len(expected.split()) == 24
    assert release.ask("tiny", prompt, 24) == dict.fromkeys(["openai", "grpc", "grpcurl"], expected)
    restricted = ["namespace", cluster.namespace, "pod-security.kubernetes.io/enforce=restricted"]
    cluster.kubectl("label", *restricted, "--overwrite", "--dry-run=server", "--warnings-as-errors")


def test_one_trace_has_every_stage_of_all_five_services(cluster, release, output, tmp_path):
    trace_id = secrets.token_hex(16)
    body = json.dumps({"token_ids": list(range(3, 303)), "max_tokens": 8, "ignore_eos": True})
    call = 'grpcurl -plaintext -H "authorization: Bearer $KVBATON_API_KEY" -rpc-header "$0" -d "$1" "$2" "$3"'
    parent = f"traceparent: 00-{trace_id}-{'1' * 16}-01"
    release.in_client("sh", "-c", call, parent, body, f"{NAME}:50051", "kvbaton.v1.Inference/Generate")
    wanted = {(f"kvbaton-{service}", stage) for service, stages in STAGES.items() for stage in stages}

    def whole_trace():
        answer = run(*cluster.enter, sys.executable, "-c", FETCH, f"http://{address}/api/traces/{trace_id}")
        (trace,) = json.loads(answer)["data"]
        spans = trace["spans"]
        found = {
            (trace["processes"][each["processID"]]["serviceName"], each["operationName"]) for each in spans
        }
        return found > wanted and spans  # the one more is the root

    # The NetworkPolicies keep the API server's proxy from Jaeger. A forwarded port starts inside the pod.
    forward = cluster.kubectl_command("port-forward", f"service/{NAME}-jaeger", ":16686")
    with subprocess.Popen(forward, stdout=subprocess.PIPE, text=True) as tunnel:
        try:
            address = tunnel.stdout.readline().split()[2]
            spans = eventually("every span", whole_trace, 60)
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
    ids = {each["spanID"] for each in spans}
    assert [each["references"][0]["spanID"] in ids for each in spans].count(False) == 1
    assert "prefill_transfer_kv_cache" in page


def test_the_metrics_api_is_only_for_the_api_server(cluster, release):
    path = f"/apis/external.metrics.k8s.io/v1beta1/namespaces/{cluster.namespace}/kvbaton_demand_open_streams"
    answer = eventually("the metrics API", lambda: cluster.kubectl("get", f"--raw={path}"))
    assert json.loads(answer)["items"][0]["metricLabels"] == {"release": NAME}
    direct = "import ssl, sys, urllib.request as u; u.urlopen(sys.argv[1], context=ssl._create_unverified_context())"
    with pytest.raises(CommandError, match=r"CERTIFICATE_REQUIRED|RemoteDisconnected|ConnectionReset|EOF"):
        release.in_client("python", "-c", direct, f"https://{NAME}-scaler:10250{path}")
