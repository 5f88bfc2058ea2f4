"""The values that fit a release's pods to a cluster, and workers across nodes."""

import kubernetes_validate
import pytest

from kvbaton.kube.relief import MODEL_LABEL
from kvbaton.scaler.pods.groups import RANK_LABEL
from tests.helm.rendering import (
    NEWEST,
    admits,
    container,
    each_helm,
    given,
    names,
    pod,
    pod_template,
    render,
    settings,
    template,
)

EVERYTHING = (
    "--set=tracing.jaeger.enabled=true,records.valkey.enabled=true,worker.sharedCache.mooncake.enabled=true"
)
GROUPS = "--set=decode.nodes=3,decode.ranks.tp=8,decode.ranks.dp=3,decode.gpu.count=8"
SETS = ["decode", "decode-n1", "decode-n2"]
ONE, TWO = (f"sha256:{digit * 64}" for digit in "12")


def valid(*flags, **options):
    rendered = render(*flags, **options)
    for document in rendered.values():
        kubernetes_validate.validate(document, NEWEST, strict=True)
    return rendered


@each_helm
def test_the_release_s_values_reach_every_object_and_pod(helm):
    values = {
        "fullnameOverride": "chat",
        "commonLabels": {"team": "7"},
        "podLabels": {"cost": "true"},
        "priorityClassName": "high",
        "schedulerName": "volcano",
        "podSecurityContext": {"runAsUser": None, "supplementalGroups": [44]},
    }
    rendered = valid(EVERYTHING, *given(values), helm=helm)
    assert all(name.removeprefix("ns:").startswith("chat") for _, name in rendered)
    assert all(each["metadata"]["labels"]["team"] == "7" for each in rendered.values())
    pods = [each["spec"]["template"] for each in rendered.values() if "template" in each.get("spec", ())]
    assert len(pods) == 11
    for each in [*pods, rendered["Pod", "chat-test"]]:
        assert each["metadata"]["labels"].items() > {"team": "7", "cost": "true"}.items()
        assert (each["spec"]["priorityClassName"], each["spec"]["schedulerName"]) == ("high", "volcano")
        security = each["spec"]["securityContext"]
        assert "runAsUser" not in security
        assert (security["runAsNonRoot"], security["supplementalGroups"]) == (True, [44])


@each_helm
def test_a_role_adds_to_the_values_of_worker_and_of_the_release(helm):
    def variables(**values):
        return [{"name": name, "value": value} for name, value in values.items()]

    sidecar = {"name": "side", "image": "side", "volumeMounts": [{"name": "own", "mountPath": "/own"}]}
    values = {
        "env": variables(A="release", B="release", HF_HOME="/mine"),
        "envFrom": [{"secretRef": {"name": "all"}}],
        "priorityClassName": "usual",
        "serviceAccount": {"annotations": {"role": "usual", "region": "north"}},
        "worker": {
            "env": variables(B="worker", C="worker"),
            "envFrom": [{"configMapRef": {"name": "workers"}}],
            "priorityClassName": "high",
            "podLabels": {"queue": "gpus"},
            "podSecurityContext": {"runAsNonRoot": False},
            "serviceAccount": {"annotations": {"role": "reader"}},
            "initContainers": [{"name": "fetch", "image": "fetch"}],
            "extraContainers": [sidecar],
            "extraVolumes": [{"name": "own", "emptyDir": {}}],
        },
        "decode": {"env": variables(C="decode")},
    }
    rendered = valid(*given(values), helm=helm)

    def own(name):
        env = container(rendered, name)["env"]
        return [each["value"] for each in env if each["name"] in ("A", "B", "C", "HF_HOME")]

    assert own("tokenizer") == ["release", "release", "/mine"]
    assert own("prefill") == ["release", "/mine", "worker", "worker"]
    assert own("decode") == ["release", "/mine", "worker", "decode"]
    assert container(rendered, "decode")["envFrom"] == values["envFrom"] + values["worker"]["envFrom"]
    decode, tokenizer = pod(rendered, "decode"), pod(rendered, "tokenizer")
    assert [each["priorityClassName"] for each in (decode, tokenizer)] == ["high", "usual"]
    assert [each["securityContext"]["runAsNonRoot"] for each in (decode, tokenizer)] == [False, True]
    assert (decode["initContainers"], decode["containers"][1:]) == (
        values["worker"]["initContainers"],
        [sidecar],
    )
    assert {"name": "own", "emptyDir": {}} in decode["volumes"]
    assert pod_template(rendered, "decode")["metadata"]["labels"]["queue"] == "gpus"
    accounts = [rendered["ServiceAccount", name]["metadata"]["annotations"] for name in ("worker", "scaler")]
    assert accounts == [{"role": "reader", "region": "north"}, {"role": "usual", "region": "north"}]


@pytest.mark.parametrize(
    ("values", "images"),
    [
        ("image.repository=host:5000/all,image.tag=v2", ["host:5000/all:v2"] * 2),
        (f"image.repository=all,image.digest={ONE}", [f"all@{ONE}"] * 2),
        ("image.registry=r,image.tag=v2,worker.image.repository=gpu", ["r/kvbaton-services:v2", "r/gpu:v2"]),
        (
            f"image.digest={ONE},worker.image.digest={TWO}",
            [f"kvbaton-services@{ONE}", f"kvbaton-worker@{TWO}"],
        ),
    ],
)
def test_images_are_named_by_repository_and_digest(values, images):
    rendered = render(f"--set={values}")
    assert [container(rendered, name)["image"] for name in ("scheduler", "decode")] == images


def test_devices_come_from_several_resources_or_from_claims():
    claims = [{"name": "gpus", "resourceClaimTemplateName": "gpu-and-card"}]
    values = {
        "prefill": {"rdma": {"resource": "rdma/a", "resources": {"rdma/b": 1, "vpc.amazonaws.com/efa": 4}}},
        "decode": {"gpu": {"resource": ""}, "rdma": {"enabled": True}, "resourceClaims": claims},
    }
    rendered = valid(*given(values))
    prefill, decode = (container(rendered, role) for role in ("prefill", "decode"))
    asked = {"rdma/a": 1, "rdma/b": 1, "vpc.amazonaws.com/efa": 4, "nvidia.com/gpu": 1}
    assert prefill["resources"]["limits"] == asked | {"memory": "65536Mi"}
    assert (list(decode["resources"]["limits"]), decode["resources"]["claims"]) == (
        ["memory"],
        [{"name": "gpus"}],
    )
    assert (pod(rendered, "decode")["resourceClaims"], settings(rendered, "decode").device) == (
        claims,
        "cuda",
    )
    assert [each["securityContext"]["capabilities"]["add"] for each in (prefill, decode)] == [
        ["IPC_LOCK"]
    ] * 2


def test_workers_on_the_host_s_network_have_the_cluster_s_dns_and_are_admitted():
    nodes = {"ipBlock": {"cidr": "10.0.8.0/24"}}
    rendered = valid(EVERYTHING, *given({"worker.hostNetwork": True, "networkPolicy.hostWorkers": [nodes]}))
    assert (
        pod(rendered, "decode").items()
        > {"hostNetwork": True, "dnsPolicy": "ClusterFirstWithHostNet"}.items()
    )
    for name in ("mesh", "mooncake", "mooncake-store"):
        assert nodes in rendered["NetworkPolicy", name]["spec"]["ingress"][0]["from"]


@each_helm
def test_each_node_of_a_worker_has_its_rank_and_finds_its_leader(helm):
    rendered = valid(GROUPS, helm=helm)
    assert names(rendered, "StatefulSet") == set(SETS) and "decode" not in names(rendered, "Deployment")
    service = rendered["Service", "decode-nodes"]
    assert service["spec"]["publishNotReadyAddresses"]
    for rank, name in enumerate(SETS):
        own, labels = settings(rendered, name), pod_template(rendered, name)["metadata"]["labels"]
        assert (own.nnodes, own.node_rank, own.tp, own.dp, labels[RANK_LABEL]) == (3, rank, 8, 3, str(rank))
        assert rendered["StatefulSet", name]["spec"]["serviceName"] == service["metadata"]["name"]
        assert own.master_addr == f"llm-kvbaton-decode-$(GROUP_INDEX).{service['metadata']['name']}"
        assert container(rendered, name)["resources"]["limits"]["nvidia.com/gpu"] == 8
        assert admits(rendered, name, "decode", own.master_port)
        # Only a leader is scraped, and only it can relieve another worker.
        scraped = rendered["Service", "decode"]["spec"]["selector"].items() <= labels.items()
        assert scraped == (MODEL_LABEL in labels) == (rank == 0)


def test_only_the_leaders_are_autoscaled_and_the_scaler_may_size_the_others():
    rendered = render(GROUPS)
    assert names(rendered, "HorizontalPodAutoscaler") == {"tokenizer", "prefill", "decode"}
    assert rendered["HorizontalPodAutoscaler", "decode"]["spec"]["scaleTargetRef"]["kind"] == "StatefulSet"
    assert "statefulset/llm-kvbaton-decode" in settings(rendered, "scaler").deployments.split(",")
    rules = [
        each for each in rendered["Role", "scaler"]["rules"] if each["resources"] == ["statefulsets/scale"]
    ]
    assert [each["resourceNames"] for each in rules] == [[f"llm-kvbaton-{name}"] for name in SETS]
    fixed = render(GROUPS, "--set=autoscaling.mode=none,decode.replicas=2")
    assert [fixed["StatefulSet", name]["spec"]["replicas"] for name in SETS] == [2, 2, 2]
    assert "needs Kubernetes 1.28" in template(GROUPS, "--kube-version=1.27.0").stderr
