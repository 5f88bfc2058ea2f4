import pytest
import yaml

from tests.helm.rendering import CHART, each_helm, template


@each_helm
@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        ("modle.name=x", "modle"),
        ("layout=both", "layout"),
        ("worker.settings.kv_tokens=1", "kv_tokens"),
        ("worker.settings.dtype=int4", "dtype"),
        ("decode.settings.page-size=32", "page-size"),
        ("decode.settings.kv-dtype=fp8", "kv-dtype"),
        ("prefill.settings.weight-dtype=fp8", "weight-dtype"),
        ("tokenizer.settings.api-key=x", "api-key"),
        ("decode.replicas=0", "workers scale to zero together"),
        ("worker.replicas=0,decode.replicas=1", "workers scale to zero together"),
        ("worker.replicas=0,autoscaling.mode=none", "nothing would start one"),
        ("worker.replicas=0,tokenizer.settings.cold-start-timeout=0", "no request could wake them"),
        ("tokenizer.replicas=0", "replicas"),
        ("autoscaling.idleSeconds=60", "needs worker.replicas 0"),
        ("targets.ttftMs=1s", "ttftMs"),
        ("targets.tpotMs=-1", "tpotMs"),
        ("worker.settings.tpot-ms=25", "tpot-ms"),
        ("autoscaling.targets.ttftMs=1000", "ttftMs"),
        (
            "targets.tpotMs=25,autoscaling.targets.kvPercent=50",
            "kvPercent has no use beside a latency target",
        ),
        ("autoscaling.targets.busyPercent=50", "needs targets.ttftMs"),
        ("layout=pair,prefill.ranks.tp=2", "gpu.count 1, and its ranks need 3"),
        ("decode.replicas=9", "maxReplicas"),
        ("worker.gpu.count=2", "gpu.count 2, and its ranks need 1"),
        ("decode.ranks.tp=2,decode.ranks.dp=4", "decode has gpu.count 1, and its ranks need 8"),
        ("layout=pair,worker.ranks.tp=2,worker.gpu.count=3", "ranks need 2 or 4"),
        ("worker.ranks.pp=2,worker.gpu.count=2", "set prefill.ranks.pp"),
        ("decode.settings.speculate=ngram", "speculate"),
        ("layout=pair,prefill.replicas=2", "prefill applies to layout split"),
        ("model.path=x", "model.path"),
        ("model.volume.hostPath.path=/m,model.revision=x", "model.revision"),
        ("autoscaling.mode=keda", "prometheusUrl"),
        ("tracing.jaeger.enabled=true,tracing.otlpEndpoint=http://x:1", "otlpEndpoint"),
        ("ingress.tlsSecret=x", "ingress.host"),
        ("worker.settings.page-size=24", "page-size"),
        ("decode.settings.max-adapters=2", "max-adapters"),
        ("worker.settings.rdma-device=mlx5_0", "rdma.resource"),
        ("prefill.gpu.count=0", "worker.settings.dtype"),
        (r"worker.resources.limits.nvidia\.com/gpu=2", "gpu.count sets that"),
        (r"worker.gpu.count=0,decode.resources.requests.nvidia\.com/gpu=1", "gpu.count sets that"),
        ("worker.rdma.resource=rdma/ib,worker.resources.limits.rdma/ib=2", "rdma.resource sets that"),
        ("tokenizer.settings.record-dir=/tmpfiles", "record-dir /tmpfiles is read-only"),
        (
            "tokenizer.settings.record-dir=/a/b,mounts[0].path=/a,mounts[0].volume.hostPath.path=/a",
            "read-only",
        ),
        ("tokenizer.settings.record=always", "record-dir"),
        (r"model.settings.load-roots=hf://me\,/adapters", "load-roots names /adapters"),
        ("mounts[0].path=/cache,mounts[0].volume.hostPath.path=/a", "/cache is taken"),
        ("mounts[0].path=/a", "volume"),
        ("env[0].name=KVBATON_RECORDS", "KVBATON_RECORDS"),
        (
            "decode.settings.host-cache-gib=61",
            "needs 66560Mi in a pod of decode, whose memory limit is 65536Mi",
        ),
        (
            "layout=pair,worker.gpu.count=2,worker.settings.host-cache-gib=61",
            "host-cache-gib 61 needs 133120Mi",
        ),
        (
            "worker.settings.host-cache-gib=12,worker.resources.limits.memory=17G",
            "raise worker.memoryPerGpu or resources.limits.memory",
        ),
        ("worker.resources.limits.memory=64GB", "64GB is not a size"),
        ("worker.settings.disk-cache=/tmp", "disk-cache"),
        ("worker.sharedCache.url=mooncake://m:1,worker.settings.host-cache-gib=0", "above 0"),
        ("worker.sharedCache.mooncake.enabled=true,decode.settings.prefix-cache=false", "need prefix-cache"),
        ("worker.diskCache.gib=5", "needs worker.diskCache.volume"),
        ("worker.diskCache.volume.emptyDir.sizeLimit=100Gi", "needs a sizeLimit of 102656Mi"),
        ("worker.diskCache.volume.emptyDir.medium=Memory", "is in memory"),
        ("worker.sharedCache.url=master:50051", "url"),
        ("worker.sharedCache.url=mooncake://m:1,worker.sharedCache.mooncake.enabled=true", "set one"),
        ("worker.sharedCache.mooncake.stores.resources.limits.memory=1Gi", "its gib sets that"),
        ("decode.env[0].name=KVBATON_TP", "KVBATON_TP"),
        (r"worker.podLabels.app\.kubernetes\.io/component=x", "is the chart's own"),
        ("fullnameOverride=Llama_3", "fullnameOverride"),
        ("image.repository=team/kvbaton:1", "repository"),
        (f"image.digest=sha256:{'0' * 64}", "set worker.image.digest too"),
        (r"model.servedNames={a\,b}", "servedNames"),
        ("worker.gpu.resource=", "would get no GPU"),
        ("worker.hostNetwork=true", "networkPolicy.hostWorkers"),
        ("worker.rdma.resources.rdma/a=1,worker.resources.limits.rdma/a=2", "rdma.resources sets that"),
        ("worker.rdma.resource=rdma/ib,keys.meshTlsSecret=tls", "set worker.settings.transport to ucx"),
        ("decode.nodes=2,decode.ranks.tp=3", "3 ranks, which 2 nodes cannot share"),
        ("decode.nodes=2,decode.ranks.tp=4,decode.gpu.count=4", "its ranks need 2 in each pod"),
        ("worker.nodes=2,worker.ranks.tp=2,layout=pair", "a pair is one pod"),
        ("worker.nodes=2,worker.ranks.tp=2,worker.spareGpu=true", "always stops before its replacement"),
        (f"worker.nodes=2,worker.ranks.tp=2,fullnameOverride={'a' * 43}", "too long for its StatefulSets"),
        (
            "decode.nodes=2,decode.ranks.tp=2,worker.sharedCache.url=mooncake://m:1",
            "cannot use worker.diskCache",
        ),
        ("decode.nodes=2,decode.ranks.tp=2,decode.settings.host-cache-gib=122", "needs 66560Mi"),
        ("gateway.hostnames={llm.example.com}", "needs gateway.parentRefs"),
        ("kvstore.replicas=2", "cannot share SQLite"),
        ("kvstore.settings.records=/a", "records"),
        ("records.urlSecret=a,records.valkey.enabled=true", "records.valkey.enabled"),
        ("records.volume.hostPath.path=/a,records.claim.size=2Gi", "records.claim"),
    ],
)
def test_a_mistake_is_refused_by_name(helm, mistake, named):
    done = template(f"--set={mistake}", helm=helm)
    assert done.returncode and named in done.stderr


@each_helm
def test_a_target_in_seconds_is_refused(helm):
    assert "tpotMs is in milliseconds" in template("--set-json=targets.tpotMs=0.025", helm=helm).stderr


def paths(values):
    for name, value in values.items():
        yield [name]
        if isinstance(value, dict) and name not in ("resources", "podSecurityContext"):
            yield from ([name, *path] for path in paths(value))


@each_helm
def test_no_value_can_be_removed(helm):
    for path in paths(yaml.safe_load((CHART / "values.yaml").read_text())):
        done = template(f"--set={'.'.join(path)}=null", helm=helm)
        assert "schema" in done.stderr and path[-1] in done.stderr, path
