"""What the chart makes of what a cluster already has, and of having no cluster to ask."""

import base64
import json
import threading
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import kubernetes_validate
import pytest

from kvbaton.scaler.metrics_api.registration import MANIFEST, SHARED_LABEL
from tests.helm.rendering import NEWEST, each_helm, names, render, settings, template

METRICS_API, APIS = "v1beta1.external.metrics.k8s.io", "/apis/apiregistration.k8s.io/v1/apiservices"
CLAIM = "/api/v1/namespaces/ns/persistentvolumeclaims/llm-kvbaton-records"
ASKING = "--dry-run=server", "--disable-openapi-validation"
CLUSTER_WIDE = {"APIService", "StorageClass", "ClusterRole", "ClusterRoleBinding"}


@cache
def discovery():
    """By path, what an API server says of itself and of the chart's kinds."""
    kinds = {"apiregistration.k8s.io/v1": {"APIService"}, "storage.k8s.io/v1": {"StorageClass"}}
    for (kind, _), document in render().items():
        kinds.setdefault(document["apiVersion"], set()).add(kind)
    paths = {
        "/version": {"gitVersion": f"v{NEWEST}.0"},
        "/api": {"versions": ["v1"]},
        "/apis": {"groups": []},
    }
    for version, own in kinds.items():
        group, _, number = version.rpartition("/")
        listed = [
            {"kind": kind, "name": f"{kind.lower()}s", "namespaced": kind not in CLUSTER_WIDE} for kind in own
        ]
        paths[f"/apis/{version}" if group else "/api/v1"] = {"groupVersion": version, "resources": listed}
        if group:
            versions = [{"groupVersion": version, "version": number}]
            paths["/apis"]["groups"].append({"name": group, "versions": versions})
    return paths


class ApiServer(BaseHTTPRequestHandler):
    """A mock of the Kubernetes API server, for the chart's `lookup` calls."""

    def do_GET(self):
        found = self.server.objects.get(self.path.partition("?")[0])
        body = json.dumps(found or {"kind": "Status", "apiVersion": "v1", "reason": "NotFound", "code": 404})
        self.send_response(200 if found else 404)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """The objects, by path, that `lookup` finds with the flags of `ASKING`."""
    objects = dict(discovery())
    with ThreadingHTTPServer(("127.0.0.1", 0), ApiServer) as server:
        server.objects = objects
        config = {
            "clusters": [{"name": "mock", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}],
            "contexts": [{"name": "mock", "context": {"cluster": "mock"}}],
            "current-context": "mock",
        }
        (tmp_path / "config").write_text(json.dumps(config))
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
        monkeypatch.setenv("KUBECACHEDIR", str(tmp_path))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield objects
        server.shutdown()


def installed(document):
    """With what Helm adds to an object of its release."""
    metadata = document.get("metadata", {})
    release = {"meta.helm.sh/release-name": "llm", "meta.helm.sh/release-namespace": "ns"}
    own = {
        "labels": {"app.kubernetes.io/managed-by": "Helm"},
        "annotations": metadata.get("annotations", {}) | release,
    }
    return document | {"metadata": metadata | own}


def provided_by(namespace, name):
    return {"kind": "APIService", "spec": {"service": {"namespace": namespace, "name": name}}}


@each_helm
def test_the_apiservice_is_left_to_the_scaler(helm):
    rendered = render(helm=helm)
    assert not names(rendered, "APIService")
    manifest = json.loads(base64.b64decode(rendered["Secret", "metrics-api"]["data"][MANIFEST]))
    (owner,) = manifest["metadata"].pop("ownerReferences")
    kubernetes_validate.validate(manifest, NEWEST, strict=True)
    assert SHARED_LABEL in manifest["metadata"]["labels"]
    assert manifest["spec"]["service"] == {
        "namespace": "ns",
        "name": rendered["Service", "scaler"]["metadata"]["name"],
        "port": settings(rendered, "scaler").metrics_api_port,
    }
    rules = {each["resources"][0]: each for each in rendered[owner["kind"], owner["name"]]["rules"]}
    assert rules["apiservices"]["resourceNames"] == [manifest["metadata"]["name"]] == [METRICS_API]
    assert rules["clusterroles"]["resourceNames"] == [owner["name"]]


@each_helm
def test_an_install_is_refused_only_if_the_apiservice_is_not_kvbaton_s(helm, cluster):
    flag = "--set=records.claim.storageClass=fast"
    shared = provided_by("other", "other-scaler") | {"metadata": {"labels": {SHARED_LABEL: "true"}}}
    for existing in (None, provided_by("ns", "llm-kvbaton-scaler"), shared):
        cluster[f"{APIS}/{METRICS_API}"] = existing
        assert render(*ASKING, flag, helm=helm) == render(flag, helm=helm)
    cluster[f"{APIS}/{METRICS_API}"] = provided_by("keda", "metrics")
    assert "the Service keda/metrics provides it" in template(*ASKING, flag, helm=helm).stderr


@each_helm
def test_the_claim_outlives_the_release_and_suits_the_next(helm, cluster):
    first = render("--set=records.claim.storageClass=fast,records.claim.size=5Gi", helm=helm)
    cluster[CLAIM] = installed(kept := first["PersistentVolumeClaim", "records"])
    assert kept["metadata"]["annotations"]["helm.sh/resource-policy"] == "keep"
    assert "Delete=false" in kept["metadata"]["annotations"]["argocd.argoproj.io/sync-options"].split(",")

    def claim(*flags):
        return render(*ASKING, *flags, helm=helm)["PersistentVolumeClaim", "records"]

    assert claim() == kept
    assert claim("--set=records.claim.size=9Gi")["spec"]["resources"]["requests"] == {"storage": "9Gi"}
    refused = template(*ASKING, "--set=records.claim.storageClass=slow", helm=helm)
    assert "already exists with the class fast" in refused.stderr
    del cluster[CLAIM]["metadata"]["annotations"][
        "kvbaton/storage-class"
    ]  # as when the cluster chose the class
    assert "storageClassName" not in claim()["spec"]
