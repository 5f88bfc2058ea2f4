"""`make lint-chart` runs the check_*.py files here."""

import json
import re
import subprocess
import tomllib

import kubernetes_validate
import pytest

from kvbaton.config.parallel import ParallelSizes
from kvbaton.scaler import demand
from kvbaton.scaler.pods import rollouts
from tests.helm.rendering import (
    CHART,
    HELMS,
    NEWEST,
    OLDEST,
    ROOT,
    admits,
    each_helm,
    mounts,
    names,
    pod,
    render,
    settings,
)

EXAMPLES = [CHART / "values.yaml", *sorted(CHART.glob("examples/*.yaml"))]
BUNDLED = {"jaeger", "valkey", "mooncake", "mooncake-store"}
# The validator has no schema for these.
CUSTOM = {"ScaledObject", "ServiceMonitor", "PrometheusRule", "HTTPRoute", "InferencePool"}


@each_helm
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_lints_and_is_valid(helm, example):
    subprocess.run(
        [helm, "lint", "--strict", f"--kube-version={NEWEST}.0", CHART, f"--values={example}"], check=True
    )
    rendered = render(f"--values={example}", helm=helm)
    for (kind, _), document in rendered.items():
        if kind not in CUSTOM:
            kubernetes_validate.validate(document, OLDEST if helm == HELMS[0] else NEWEST, strict=True)
    for name in names(rendered, "StatefulSet") | names(rendered, "Deployment") - BUNDLED:
        assert settings(rendered, name).drain_timeout < pod(rendered, name)["terminationGracePeriodSeconds"]


def test_the_default_is_split_with_three_hpas():
    rendered = render()
    assert names(rendered, "HorizontalPodAutoscaler") == {"tokenizer", "prefill", "decode"}
    assert names(rendered, "Deployment") == {
        "tokenizer",
        "scheduler",
        "kvstore",
        "prefill",
        "decode",
        "scaler",
    }
    assert not CUSTOM & {kind for kind, _ in rendered}
    used = set()
    for name in names(rendered, "HorizontalPodAutoscaler"):
        # With replicas, an upgrade would undo the HPA's work.
        assert "replicas" not in rendered["Deployment", name]["spec"]
        metrics = rendered["HorizontalPodAutoscaler", name]["spec"]["metrics"]
        used |= {each["external"]["metric"]["name"] for each in metrics}
    assert used == {demand.PROMPT_TOKENS, demand.KV_PERCENT, demand.WAITING_REQUESTS, demand.OPEN_STREAMS}


def test_the_chart_installs_the_images_of_this_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    spec = pod(render("--set=image.registry=example.com/team/,image.pullSecrets={pull}"), "decode")
    assert spec["containers"][0]["image"] == f"example.com/team/kvbaton-worker:{version}"
    assert spec["imagePullSecrets"] == [{"name": "pull"}]


def test_a_role_overrides_the_worker_block_even_with_false_and_zero():
    shared = "worker.settings.overlap=true,worker.settings.kv-tokens=2000000,worker.settings.dtype=bfloat16"
    rendered = render(f"--set={shared},prefill.settings.overlap=false,prefill.gpu.count=0")
    prefill, decode = settings(rendered, "prefill"), settings(rendered, "decode")
    assert (prefill.overlap, prefill.device, prefill.kv_tokens) == (False, "cpu", 2_000_000)
    assert (decode.overlap, decode.device) == (True, "cuda")


@each_helm
def test_ranks_are_set_by_role_and_share_a_pod(helm):
    sizes = "--set=worker.ranks.tp=2,prefill.ranks.pp=3"
    rendered = render(sizes, "--set=prefill.gpu.count=6,decode.gpu.count=2", helm=helm)
    assert [ParallelSizes.of(settings(rendered, role)) for role in ("prefill", "decode")] == [
        (2, 3, 1),
        (2, 1, 1),
    ]
    assert pod(rendered, "prefill")["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == 6
    pair = settings(render(sizes, "--set=layout=pair,worker.gpu.count=8", helm=helm), "pair")
    assert [ParallelSizes.of(pair, role) for role in ("prefill", "decode")] == [(2, 3, 1), (2, 1, 1)]


def test_text_stays_text():
    text = "{{ x }} $(KVBATON_API_KEY) \"a\": 'b'\n- c"
    rendered = render(f"--set-json=tokenizer.settings.chat-template={json.dumps(text)}")
    assert settings(rendered, "tokenizer").chat_template == text
    assert "$$(KVBATON_API_KEY)" in json.dumps(pod(rendered, "tokenizer"))


def test_without_autoscaling_or_generated_keys_nothing_is_cluster_wide_or_secret():
    rendered = render("--set=autoscaling.mode=none,keys.existingSecret=mine,layout=unified,worker.replicas=7")
    assert {each["metadata"].get("namespace") for each in rendered.values()} == {"ns"}
    assert not names(rendered, "Secret") and not names(rendered, "HorizontalPodAutoscaler")
    assert rendered["Deployment", "unified"]["spec"]["replicas"] == 7


def test_alerts_and_panels_use_metrics_that_exist():
    rendered = render("--set=monitoring.alerts=true,monitoring.dashboard=true")
    (group,) = rendered["PrometheusRule", "llm-kvbaton"]["spec"]["groups"]
    (dashboard,) = map(json.loads, rendered["ConfigMap", "dashboard"]["data"].values())
    queries = [
        each["expr"]
        for each in group["rules"] + [t for panel in dashboard["panels"] for t in panel["targets"]]
    ]
    source = "".join(
        path.read_text() for path in [*ROOT.glob("services/**/*.py"), *ROOT.glob("kvbaton/**/*.py")]
    )
    for query in queries:
        assert 'namespace="ns",release="llm-kvbaton"' in query
        for name in re.findall(r"((?:kvbaton_|vllm:)\w+?)(?:_total|_bucket)?\{", query):
            assert f'"{name}"' in source


@pytest.mark.parametrize("release", ["llama-3.1", "8b", "8" + "a" * 43 + ".b" * 4])
def test_any_release_name_gives_valid_services(release):
    bundled = (
        "tracing.jaeger.enabled=true,records.valkey.enabled=true,worker.sharedCache.mooncake.enabled=true"
    )
    rendered = render(f"--set={bundled}", release=release)
    services = names(rendered, "Service")
    assert len(services) == 10
    assert all(re.fullmatch("[a-z]([-a-z0-9]{0,61}[a-z0-9])?", each) for each in services)


def test_a_pair_is_probed_on_the_port_that_speaks_for_both_and_dies_fast():
    rendered = render("--set=layout=pair,worker.gpu.count=2")
    (container,) = pod(rendered, "pair")["containers"]
    probes = [container[f"{kind}Probe"] for kind in ("startup", "liveness", "readiness")]
    assert {each["grpc"]["port"] for each in probes} == {settings(rendered, "pair").port + 2}
    assert [each.get("terminationGracePeriodSeconds") for each in probes] == [20, 20, None]


@each_helm
def test_a_pair_on_one_gpu_is_one_worker(helm):
    rendered = render("--set=layout=pair,monitoring.serviceMonitor=true", helm=helm)
    (container,), own = pod(rendered, "pair")["containers"], settings(rendered, "pair")
    assert (container["args"], own.role) == (["worker"], "unified")
    assert container["readinessProbe"]["httpGet"] == {"path": "/readyz", "port": "metrics"}
    assert {each["port"] for each in rendered["Service", "pair"]["spec"]["ports"]} == {
        own.port,
        own.metrics_port,
    }
    assert [each["port"] for each in rendered["ServiceMonitor", "llm-kvbaton"]["spec"]["endpoints"]] == [
        "metrics"
    ]
    assert "unified" in rendered["Pod", "test"]["spec"]["containers"][0]["command"]
    on_cpus = render("--set=layout=pair,worker.gpu.count=0", helm=helm)
    assert pod(on_cpus, "pair")["containers"][0]["args"] == ["pair"]


def test_records_are_open_to_the_services_and_to_no_stranger():
    rendered = render("--set=records.valkey.enabled=true")
    for source, target, port in [("tokenizer", "kvstore", 50051), ("kvstore", "valkey", 6379)]:
        assert admits(rendered, source, target, port) and not admits(rendered, None, target, port)


def test_the_metrics_api_is_on_the_kubelet_s_port():
    rendered = render()
    assert settings(rendered, "scaler").metrics_api_port == 10250
    assert admits(rendered, None, "scaler", 10250)


def test_the_scaler_may_hurry_only_workers_with_no_spare_gpu():
    rendered = render("--set=prefill.spareGpu=true")
    labelled = {
        name
        for name in names(rendered, "Deployment")
        if rendered["Deployment", name]["metadata"]["labels"].get(rollouts.RELEASE_LABEL) == "llm-kvbaton"
    }
    assert labelled == {"decode"}
    strategy = rendered["Deployment", "decode"]["spec"]["strategy"]
    assert strategy["rollingUpdate"]["maxUnavailable"] == rollouts.USUAL
    rules = [each for each in rendered["Role", "scaler"]["rules"] if each["resources"] == ["deployments"]]
    assert [each.get("resourceNames") for each in rules if "patch" in each["verbs"]] == [
        ["llm-kvbaton-decode"]
    ]


@pytest.mark.parametrize(
    ("values", "writer", "claimed"),
    [
        ("records.claim.storageClass=fast", "kvstore", "llm-kvbaton-records"),
        ("records.volume.persistentVolumeClaim.claimName=mine", "kvstore", "mine"),
        ("records.valkey.enabled=true,kvstore.replicas=2", "valkey", "llm-kvbaton-records"),
        ("records.urlSecret=mine,kvstore.replicas=2", None, None),
    ],
)
def test_one_pod_at_a_time_has_the_records_volume(values, writer, claimed):
    rendered = render(f"--set={values}")
    writers = {name for name in names(rendered, "Deployment") if "/records" in mounts(rendered, name)}
    assert writers == {writer} - {None}
    assert bool(names(rendered, "PersistentVolumeClaim")) == (claimed == "llm-kvbaton-records")
    assert settings(rendered, "kvstore").records.startswith("/records/") == (writer == "kvstore")
    if writer:
        spec = rendered["Deployment", writer]["spec"]
        assert (spec["replicas"], spec["strategy"]) == (1, {"type": "Recreate"})
        assert mounts(rendered, writer)["/records"] == (
            {"persistentVolumeClaim": {"claimName": claimed}},
            False,
        )


def test_tokenizers_and_workers_share_model_settings_and_mounts():
    given = [{"path": "/a", "volume": {"hostPath": {"path": "/x"}}}]
    given.append({"path": "/dumps", "volume": {"emptyDir": {}}, "writable": True})
    rendered = render(
        f"--set-json=mounts={json.dumps(given)}",
        r"--set=model.settings.load-roots=/a/lora\, hf://me,model.settings.pooling=mean",
        "--set=tokenizer.settings.record-dir=/dumps",
    )
    for name in ("tokenizer", "prefill", "decode"):
        own = settings(rendered, name)
        assert (own.pooling, own.load_roots) == ("mean", "/a/lora, hf://me")
        assert mounts(rendered, name)["/a"] == (given[0]["volume"], True)
        assert mounts(rendered, name)["/dumps"] == (given[1]["volume"], False)


def test_helm_test_waits_for_the_slower_role_and_keeps_its_log():
    test = render("--set=prefill.startupSeconds=5000")["Pod", "test"]
    assert test["spec"]["containers"][0]["command"][-1] == "5000"
    assert test["metadata"]["annotations"]["helm.sh/hook-delete-policy"] == "before-hook-creation"


def test_an_rdma_worker_keeps_the_variables_that_setpriv_would_lose():
    rendered = render("--set=worker.rdma.resource=rdma/ib,env[0].name=TMPDIR,env[1].name=HF_TOKEN")
    (in_image,) = re.findall(r"LD_LIBRARY_PATH=\S+", (ROOT / "Dockerfile").read_text())
    command = pod(rendered, "decode")["containers"][0]["command"]
    assert command[command.index("env") + 1 : command.index("tini")] == [in_image, "TMPDIR=$(TMPDIR)"]
