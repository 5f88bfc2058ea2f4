"""Several releases in one cluster, rendered by a GitOps tool, with their secrets and their routes."""

import os
from pathlib import Path

import jsonschema
import pytest
import yaml

from kvbaton.scaler.metrics_api import other_releases
from tests.helm.rendering import (
    CHART,
    container,
    each_helm,
    given,
    mounts,
    names,
    pod_template,
    render,
    settings,
    template,
)

GATEWAY = f"--values={CHART}/examples/gateway.yaml"
PICKER = "--set=gateway.endpointPicker.service=picker"
CRDS = {
    "HTTPRoute": "gateway.networking.k8s.io_httproutes.yaml",
    "InferencePool": "inference.networking.k8s.io_inferencepools.yaml",
}


@each_helm
@pytest.mark.parametrize("values", ["values.yaml", "examples/rdma-fleet.yaml"])
def test_two_renders_are_equal(helm, values):
    first, second = (template(f"--values={CHART / values}", helm=helm).stdout for _ in range(2))
    assert first and first == second


def test_two_releases_of_a_namespace_share_no_object_and_select_no_pod_of_the_other():
    first, second = (render(GATEWAY, PICKER, release=name) for name in ("a", "b"))
    assert not first.keys() & second.keys()
    theirs = [pod_template(second, name)["metadata"]["labels"] for name in names(second, "Deployment")]
    specs = [each.get("spec", {}) for each in first.values()]
    selectors = [spec[field] for spec in specs for field in ("selector", "podSelector") if field in spec]
    assert len(selectors) > len(names(first, "Service"))
    for each in selectors:
        assert not any(each.get("matchLabels", each).items() <= labels.items() for labels in theirs)


def test_another_release_s_scaler_can_read_this_one_s_signals():
    rendered = render(*given({"networkPolicy.monitors": [{"podSelector": {"matchLabels": {"a": "b"}}}]}))
    own, service = settings(rendered, "scaler"), rendered["Service", "scaler"]["metadata"]["name"]
    url = other_releases.URL.format(namespace="ns", release=own.release)
    assert url == f"http://{service}.ns.svc:{own.metrics_port}/metrics"
    rules = rendered["NetworkPolicy", "scaler"]["spec"]["ingress"]
    ((peer,),) = (each["from"] for each in rules if each["ports"] == [{"port": own.metrics_port}])
    theirs = pod_template(render(release="other"), "other-kvbaton-scaler")["metadata"]["labels"]
    assert peer["namespaceSelector"] == {} and peer["podSelector"]["matchLabels"].items() <= theirs.items()


def test_secrets_are_files_that_follow_their_changes_and_go_only_where_they_are_needed():
    rendered = render("--set=keys.existingSecret=mine,keys.tenantsSecret=teams,keys.meshTlsSecret=tls")
    assert not names(rendered, "Job")
    for name in names(rendered, "Deployment"):
        own = settings(rendered, name)
        files = {
            f"{path}/{item['path']}": (source["secret"]["secretName"], item["key"])
            for path, (source, _) in mounts(rendered, name).items()
            for item in source.get("secret", {}).get("items", ())
        }
        assert files == {
            own.mesh_token_file: ("mine", "mesh-token"),
            own.mesh_cert: ("tls", "tls.crt"),
            own.mesh_key: ("tls", "tls.key"),
            own.mesh_ca: ("tls", "ca.crt"),
        } | ({own.api_keys: ("teams", "tenants.yaml")} if name == "tokenizer" else {})
        assert not any("subPath" in each for each in container(rendered, name)["volumeMounts"])
        assert ("grpc" in container(rendered, name)["readinessProbe"]) == (name == "tokenizer")


def test_the_route_matches_each_served_name_and_adapter():
    rendered = render(GATEWAY, "--set=gateway.adapters={sql}")
    served = settings(rendered, "tokenizer").served_model_name.split(",")
    (rule,) = rendered["HTTPRoute", "llm-kvbaton"]["spec"]["rules"]
    assert (
        [each["headers"][0]["value"] for each in rule["matches"]]
        == [*served, "sql"]
        == ["qwen3-8b", "chat", "sql"]
    )
    (backend,) = rule["backendRefs"]
    assert backend["port"] in [
        each["port"] for each in rendered[backend["kind"], backend["name"]]["spec"]["ports"]
    ]
    assert not names(rendered, "InferencePool")


def test_the_pool_is_the_api_servers():
    rendered = render(GATEWAY, PICKER, "--set=gateway.catchAll=true")
    (rule,) = rendered["HTTPRoute", "llm-kvbaton"]["spec"]["rules"]
    assert "headers" not in rule["matches"][-1]
    pool = rendered[rule["backendRefs"][0]["kind"], rule["backendRefs"][0]["name"]]["spec"]
    assert pool["selector"] == rendered["Deployment", "tokenizer"]["spec"]["selector"]
    assert pool["targetPorts"] == [{"number": settings(rendered, "tokenizer").http_port}]


def closed(schema):
    """Kubernetes refuses a field that the schema does not name."""
    if "items" in schema:
        return schema | {"items": closed(schema["items"])}
    if "properties" not in schema:
        return schema
    fields = {name: closed(field) for name, field in schema["properties"].items()}
    return schema | {"properties": fields, "additionalProperties": False}


@pytest.mark.parametrize("kind", CRDS)
def test_the_gateway_objects_fit_their_published_schemas(kind):
    file = Path(os.environ.get("KVBATON_TEST_DATA", ""), "crds", CRDS[kind])
    if not file.is_file():
        pytest.skip(f"needs the published {file.name} in $KVBATON_TEST_DATA/crds")
    crd = yaml.load(file.read_text(), yaml.CSafeLoader)["spec"]
    schemas = {
        f"{crd['group']}/{each['name']}": each["schema"]["openAPIV3Schema"] for each in crd["versions"]
    }
    adapters = [f"a{number}" for number in range(61)]
    most = {"gateway.adapters": adapters, "gateway.catchAll": True, "gateway.timeout": ""}
    for flags in [[PICKER], [PICKER, *given(most)], *([[]] if kind == "HTTPRoute" else [])]:
        document = render(GATEWAY, *flags)[kind, "llm-kvbaton"]
        jsonschema.Draft4Validator(closed(schemas[document["apiVersion"]])).validate(document)
