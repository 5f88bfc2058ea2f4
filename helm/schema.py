"""Generate kvbaton/values.schema.json, or with --check, fail if it is stale.

The `settings` maps come from kvbaton/config/settings.py, so that `helm install` refuses what a pod would.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import yaml

from kvbaton.config import settings
from kvbaton.config.flags import options_of

Schema = dict[str, Any]
FILE = Path(__file__).resolve().parent / "kvbaton" / "values.schema.json"
# The chart sets these itself, or its probes could not work with them.
RESERVED = {
    *("host", "metrics_port", "otlp_endpoint", "drain_timeout", "model", "revision", "device", "scheduler"),
    *("mesh_token", "mesh_cert", "mesh_key", "mesh_ca", "api_key", "admin_key", "tls_cert", "tls_key"),
    *("http_port", "grpc_port", "served_model_name", "connection_age", "records"),
    *("mesh_token_file", "api_keys"),
    *("disk_cache", "disk_cache_gib", "shared_cache"),
}
# Roles that differed in one of these could not be paired, or not for every LoRA adapter.
FINGERPRINTED = {
    "dtype",
    "weight_dtype",
    "kv_dtype",
    "page_size",
    "checksums",
    "deterministic",
    "random_weights",
    "max_adapters",
    "max_adapter_rank",
    "speculate",
    "language_model_only",
    "mm_processor_kwargs",
}


TEXT: Schema = {"type": "string"}
SWITCH: Schema = {"type": "boolean"}
MAP: Schema = {"type": "object"}  # Kubernetes checks what is inside
TEXT_MAP: Schema = {"type": "object", "additionalProperties": TEXT}
VOLUME: Schema = {"type": "object", "maxProperties": 1, "additionalProperties": MAP}
URL: Schema = {"type": "string", "pattern": "^(https?://.+)?$"}
SIZE: Schema = {"type": "string", "pattern": "^[0-9]+([KMGT]i|[kMGT])?$"}
MILLISECONDS: Schema = {"type": "number", "minimum": 0}
DIGEST: Schema = {"type": "string", "pattern": "^(sha256:[0-9a-f]{64})?$"}
REPOSITORY: Schema = {"type": "string", "pattern": "^(([^@]+/)?[^@:/]+)?$"}  # with no tag or digest
MODEL_NAME: Schema = {"type": "string", "pattern": r"^[^,\s]([^,]*[^,\s])?$"}
QUANTITIES: Schema = {"type": "object", "additionalProperties": {"type": ["string", "number"]}}


def block(**fields: Schema) -> Schema:
    return {"type": "object", "additionalProperties": False, "properties": fields}


def whole(least: int, most: int = 2**31 - 1) -> Schema:
    return {"type": "integer", "minimum": least, "maximum": most}


def one_of(*words: str) -> Schema:
    return {"enum": list(words)}


def many(item: Schema) -> Schema:
    return {"type": "array", "items": item}


def flags(group: type, without: set[str] = RESERVED) -> Schema:
    fields = {}
    for item in options_of(group):
        if item.name not in without:
            kind = {int: "integer", float: "number", bool: "boolean", str: "string"}[item.kind]
            bounds = {"minimum": item.least, "maximum": item.most, "enum": list(item.choices) or None}
            if item.name == "page_size":
                bounds["enum"] = [2**power for power in range(int(item.most or 0).bit_length())]
            fields[item.name.replace("_", "-")] = {"type": kind} | {
                name: bound for name, bound in bounds.items() if bound is not None
            }
    return block(**fields)


RESOURCES = block(requests=QUANTITIES, limits=QUANTITIES)
PLACEMENT = {"nodeSelector": TEXT_MAP, "tolerations": many(MAP), "affinity": MAP}
NAMED = many(MAP | {"required": ["name"]})
ACCOUNT = block(annotations=TEXT_MAP)
# For the whole release, and for each service.
COMMON = {
    "env": many(block(name=TEXT, value=TEXT, valueFrom=MAP) | {"required": ["name"]}),
    "envFrom": many(MAP),
    "podLabels": TEXT_MAP,
    "priorityClassName": TEXT,
    "schedulerName": TEXT,
    "podSecurityContext": MAP,
}


def pods(fewest: int = 1, **own: Schema) -> Schema:
    return block(
        replicas=whole(fewest),
        resources=RESOURCES,
        podAnnotations=TEXT_MAP,
        initContainers=NAMED,
        extraContainers=NAMED,
        extraVolumes=NAMED,
        **PLACEMENT,
        **COMMON,
        **own,
    )


def worker(without: set[str], **own: Schema) -> Schema:
    return pods(
        0,
        maxReplicas=whole(1),
        settings=flags(settings.EngineSettings, without),
        gpu=block(resource=TEXT, count=whole(0, 128)),
        ranks=block(tp=whole(1, 64), pp=whole(1, 64), dp=whole(1, 64)),
        nodes=whole(1, 64),
        rdma=block(
            resource=TEXT, resources=MAP | {"additionalProperties": whole(1)}, enabled=SWITCH, networks=TEXT
        ),
        resourceClaims=NAMED,
        hostNetwork=SWITCH,
        memoryPerGpu=SIZE,
        sharedMemory=SIZE,
        startupSeconds=whole(10, 86400),
        spareGpu=SWITCH,
        runtimeClassName=TEXT,
        **own,
    )


def caches() -> dict[str, Schema]:
    gib = {"type": "number", "minimum": 0.1}
    mooncake = block(
        enabled=SWITCH,
        master=block(resources=RESOURCES, **PLACEMENT),
        stores=block(replicas=whole(1), gib=gib, resources=RESOURCES, **PLACEMENT),
    )
    url = TEXT | {"pattern": r"^(mooncake://[^/?@]+:[0-9]+/?(\?.+)?)?$"}
    return {"diskCache": block(volume=VOLUME, gib=gib), "sharedCache": block(url=url, mooncake=mooncake)}


def values() -> Schema:
    targets = block(
        busyPercent=whole(1, 100),
        promptTokens=whole(1),
        kvPercent=whole(1, 100),
        waitingRequests=whole(1),
        openStreams=whole(1),
    )
    folder = TEXT | {"pattern": "^(/[^/]+)+$"}
    mount = block(path=folder, volume=VOLUME | {"minProperties": 1}, writable=SWITCH)
    gateway = block(
        parentRefs=NAMED,
        hostnames=many(TEXT),
        modelHeader=TEXT | {"minLength": 1},
        adapters=many(TEXT | {"minLength": 1}),
        catchAll=SWITCH,
        timeout=TEXT | {"pattern": "^([0-9]{1,5}(h|m|s|ms)){0,4}$"},
        endpointPicker=block(service=TEXT, port=whole(1, 65535)),
    )
    return block(
        fullnameOverride=TEXT | {"pattern": "^([a-z]([-a-z0-9]{0,51}[a-z0-9])?)?$"},
        commonLabels=TEXT_MAP,
        serviceAccount=ACCOUNT,
        **COMMON,
        image=block(
            registry=TEXT,
            repository=REPOSITORY,
            tag=TEXT,
            digest=DIGEST,
            pullPolicy=one_of("Always", "IfNotPresent", "Never"),
            pullSecrets=many(TEXT),
        ),
        model=block(
            name=TEXT | {"minLength": 1},
            servedNames=many(MODEL_NAME) | {"uniqueItems": True},
            revision=TEXT,
            tokenSecret=TEXT,
            volume=VOLUME,
            path=TEXT,
            settings=flags(settings.ModelSettings),
        ),
        cache=VOLUME,
        mounts=many(mount | {"required": ["path", "volume"]}),
        records=block(
            claim=block(storageClass=TEXT, size=SIZE),
            volume=VOLUME,
            urlSecret=TEXT,
            valkey=block(enabled=SWITCH, image=TEXT, resources=RESOURCES),
        ),
        layout=one_of("split", "pair", "unified"),
        targets=block(ttftMs=MILLISECONDS, tpotMs=MILLISECONDS),
        keys=block(existingSecret=TEXT, tenantsSecret=TEXT, meshTlsSecret=TEXT),
        drainSeconds=whole(0, 86400),
        settings=flags(settings.CommonSettings),
        spreadOver=many(TEXT) | {"uniqueItems": True},
        worker=worker(
            RESERVED, image=block(repository=REPOSITORY, digest=DIGEST), serviceAccount=ACCOUNT, **caches()
        ),
        prefill=worker(RESERVED | FINGERPRINTED),
        decode=worker(RESERVED | FINGERPRINTED),
        tokenizer=pods(
            maxReplicas=whole(1), settings=flags(settings.ApiServerSettings), serviceAccount=ACCOUNT
        ),
        scheduler=pods(settings=flags(settings.QueueSettings), serviceAccount=ACCOUNT),
        kvstore=pods(settings=flags(settings.RoomSettings)),
        scaler=pods(serviceAccount=ACCOUNT),
        autoscaling=block(
            mode=one_of("builtin", "adapter", "keda", "none"),
            prometheusUrl=URL,
            targets=targets,
            scaleDownSeconds=whole(0, 3600),
            idleSeconds=whole(1),
        ),
        service=block(
            type=one_of("ClusterIP", "NodePort", "LoadBalancer"),
            ipFamilyPolicy=one_of("", "SingleStack", "PreferDualStack", "RequireDualStack"),
            annotations=TEXT_MAP,
        ),
        ingress=block(host=TEXT, className=TEXT, tlsSecret=TEXT, annotations=TEXT_MAP),
        gateway=gateway,
        networkPolicy=block(enabled=SWITCH, clients=many(MAP), monitors=many(MAP), hostWorkers=many(MAP)),
        tracing=block(otlpEndpoint=URL, jaeger=block(enabled=SWITCH, image=TEXT, resources=RESOURCES)),
        monitoring=block(serviceMonitor=SWITCH, alerts=SWITCH, dashboard=SWITCH, labels=TEXT_MAP),
        **{"global": MAP},  # Helm adds it when this is another chart's dependency
    )


def requiring(schema: Schema, defaults: Any) -> Schema:
    """Helm takes a null to mean that a value is removed, and the templates count on each that has a default."""
    if schema is RESOURCES or not defaults or "properties" not in schema:
        return schema
    fields = {name: requiring(field, defaults.get(name)) for name, field in schema["properties"].items()}
    return schema | {"properties": fields, "required": list(defaults)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    schema = requiring(values(), yaml.safe_load(FILE.with_name("values.yaml").read_text()))
    text = json.dumps({"$schema": "http://json-schema.org/draft-07/schema#"} | schema, indent=1) + "\n"
    if not parser.parse_args().check:
        FILE.write_text(text)
    elif not FILE.is_file() or FILE.read_text() != text:
        sys.exit(f"{FILE.name} is stale; run `make chart-schema`")


if __name__ == "__main__":
    main()
