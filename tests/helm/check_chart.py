"""`make lint-chart` runs these, with every Helm in $HELMS."""

import argparse
import json
import os
import re
import subprocess
import tomllib
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from kvbaton.cli.service import SERVICES
from kvbaton.options import load, options_of
from kvbaton.scaler.demand import SIGNALS

ROOT = Path(__file__).parents[2]
CHART = ROOT / "helm/kvbaton"
HELMS = os.environ.get("HELMS", "helm").split()
EXAMPLES = [CHART / "values.yaml", *sorted(CHART.glob("examples/*.yaml"))]
OLDEST, NEWEST = "1.27", "1.34"
CUSTOM = {
    "ScaledObject",
    "ServiceMonitor",
    "PrometheusRule",
    "APIService",
}  # the validator has no schema for these


def template(*flags, helm=HELMS[-1]):
    command = [helm, "template", "llm", CHART, "--namespace=ns", f"--kube-version={NEWEST}.0", *flags]
    return subprocess.run(command, capture_output=True, text=True)


def render(*flags, helm=HELMS[-1]):
    done = template(*flags, helm=helm)
    assert done.returncode == 0, done.stderr
    documents = list(filter(None, yaml.load_all(done.stdout, yaml.CSafeLoader)))
    named = {
        (each["kind"], each["metadata"]["name"].removeprefix("llm-kvbaton-")): each for each in documents
    }
    assert len(named) == len(documents)
    return named


def names(rendered, kind):
    return {name for each, name in rendered if each == kind}


def pod(rendered, name):
    return rendered["Deployment", name]["spec"]["template"]["spec"]


def settings(rendered, name):
    """What the service would make of its variables. It must know every one."""
    (container,) = pod(rendered, name)["containers"]
    pairs = [(each["name"], each.get("value", "from-elsewhere")) for each in container["env"]]
    ours = {
        variable: value.replace("$$", "$") for variable, value in pairs if variable.startswith("KVBATON_")
    }
    kind = SERVICES[container["args"][0]]
    assert len(dict(pairs)) == len(pairs)
    assert ours.keys() <= {each.variable for each in options_of(kind)}
    return load(kind, argparse.Namespace(), ours)


@pytest.mark.parametrize("helm", HELMS, ids=lambda path: Path(path).parent.parent.name)
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_lints_and_is_valid(helm, example):
    subprocess.run(
        [helm, "lint", "--strict", f"--kube-version={NEWEST}.0", CHART, f"--values={example}"], check=True
    )
    rendered = render(f"--values={example}", helm=helm)
    for (kind, _), document in rendered.items():
        if kind not in CUSTOM:
            kubernetes_validate.validate(document, OLDEST if helm == HELMS[0] else NEWEST, strict=True)
    for name in names(rendered, "Deployment") - {"jaeger"}:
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
    assert CUSTOM & {kind for kind, _ in rendered} == {"APIService"}
    used = set()
    for name in names(rendered, "HorizontalPodAutoscaler"):
        assert (
            "replicas" not in rendered["Deployment", name]["spec"]
        )  # or an upgrade would undo the HPA's work
        metrics = rendered["HorizontalPodAutoscaler", name]["spec"]["metrics"]
        used |= {each["external"]["metric"]["name"] for each in metrics}
    assert used == set(SIGNALS)


def test_the_chart_installs_the_images_of_this_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    spec = pod(render("--set=image.registry=example.com/team/,image.pullSecrets={pull}"), "decode")
    assert spec["containers"][0]["image"] == f"example.com/team/kvbaton-worker:{version}"
    assert spec["imagePullSecrets"] == [{"name": "pull"}]


def test_a_role_overrides_the_worker_block_even_with_false_and_zero():
    shared = "worker.settings.overlap=true,worker.settings.kv-tokens=2000000"
    rendered = render(f"--set={shared},prefill.settings.overlap=false,prefill.gpu.count=0")
    prefill, decode = settings(rendered, "prefill"), settings(rendered, "decode")
    assert (prefill.overlap, prefill.device, prefill.kv_tokens) == (False, "cpu", 2_000_000)
    assert (decode.overlap, decode.device) == (True, "cuda")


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
    source = "".join(path.read_text() for path in ROOT.glob("services/**/*.py"))
    for query in queries:
        assert 'namespace="ns",release="llm-kvbaton"' in query
        for name in re.findall(r"((?:kvbaton_|vllm:)\w+?)(?:_total|_bucket)?\{", query):
            assert f'"{name}"' in source


@pytest.mark.parametrize("helm", HELMS, ids=lambda path: Path(path).parent.parent.name)
@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        ("modle.name=x", "modle"),
        ("layout=both", "layout"),
        ("worker.settings.kv_tokens=1", "kv_tokens"),
        ("worker.settings.dtype=int4", "dtype"),
        ("decode.settings.page-size=32", "page-size"),
        ("tokenizer.settings.api-key=x", "api-key"),
        ("decode.replicas=0", "replicas"),
        ("decode.replicas=9", "maxReplicas"),
        ("worker.gpu.count=2", "gpu.count"),
        ("layout=pair,prefill.replicas=2", "prefill applies to layout split"),
        ("model.path=x", "model.path"),
        ("model.volume.hostPath.path=/m,model.revision=x", "model.revision"),
        ("autoscaling.mode=keda", "prometheusUrl"),
        ("tracing.jaeger.enabled=true,tracing.otlpEndpoint=http://x:1", "otlpEndpoint"),
        ("ingress.tlsSecret=x", "ingress.host"),
    ],
)
def test_a_mistake_is_refused_by_name(helm, mistake, named):
    done = template(f"--set={mistake}", helm=helm)
    assert done.returncode and named in done.stderr
