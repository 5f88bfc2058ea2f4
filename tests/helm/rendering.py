"""Renders the chart with the Helms in $HELMS, and reads the result as the services would."""

import argparse
import json
import os
import subprocess
from pathlib import Path

import pytest
import yaml

from kvbaton.cli.service import SERVICES
from kvbaton.config.flags import load, options_of

ROOT = Path(__file__).parents[2]
CHART = ROOT / "helm/kvbaton"
HELMS = os.environ.get("HELMS", "helm").split()
OLDEST, NEWEST = "1.27", "1.34"
each_helm = pytest.mark.parametrize("helm", HELMS, ids=lambda path: Path(path).parent.parent.name)


def template(*flags, helm=HELMS[-1], release="llm"):
    command = [helm, "template", release, CHART, "--namespace=ns", f"--kube-version={NEWEST}.0", *flags]
    return subprocess.run(command, capture_output=True, text=True)


def render(*flags, **options):
    done = template(*flags, **options)
    assert done.returncode == 0, done.stderr
    documents = list(filter(None, yaml.load_all(done.stdout, yaml.CSafeLoader)))
    named = {
        (each["kind"], each["metadata"]["name"].removeprefix("llm-kvbaton-")): each for each in documents
    }
    assert len(named) == len(documents)
    return named


def names(rendered, kind):
    return {name for each, name in rendered if each == kind}


def pod_template(rendered, name):
    (workload,) = (rendered[kind, name] for kind in ("Deployment", "StatefulSet") if (kind, name) in rendered)
    return workload["spec"]["template"]


def pod(rendered, name):
    return pod_template(rendered, name)["spec"]


def container(rendered, name):
    return pod(rendered, name)["containers"][0]


def given(values):
    """The flags that set these values."""
    return [f"--set-json={name}={json.dumps(value)}" for name, value in values.items()]


def settings(rendered, name):
    """What the service would make of its variables. It must know every one."""
    own = container(rendered, name)
    pairs = [(each["name"], each.get("value", "from-elsewhere")) for each in own["env"]]
    ours = {
        variable: value.replace("$$", "$") for variable, value in pairs if variable.startswith("KVBATON_")
    }
    kind = SERVICES[own["args"][0]]
    assert len(dict(pairs)) == len(pairs)
    assert ours.keys() <= {each.variable for each in options_of(kind)}
    return load(kind, argparse.Namespace(), ours)


def mounts(rendered, name):
    """By path: the volume's source, and whether it is read-only."""
    sources = {each["name"]: each for each in pod(rendered, name)["volumes"]}
    return {
        each["mountPath"]: (
            {key: value for key, value in sources[each["name"]].items() if key != "name"},
            each.get("readOnly", False),
        )
        for each in pod(rendered, name)["containers"][0]["volumeMounts"]
    }


def admits(rendered, source, target, port):
    """Whether the NetworkPolicies let one Deployment's pods call another's. No source is a stranger."""

    def selects(selector, name):
        labels = pod_template(rendered, name)["metadata"]["labels"] if name else {}
        assert all(each["operator"] == "NotIn" for each in selector.get("matchExpressions", ()))
        excluded = any(
            labels.get(each["key"]) in each["values"] for each in selector.get("matchExpressions", ())
        )
        return selector["matchLabels"].items() <= labels.items() and not excluded

    policies = [rendered["NetworkPolicy", name]["spec"] for name in names(rendered, "NetworkPolicy")]
    return any(
        {"port": port} in rule.get("ports", [{"port": port}])
        and ("from" not in rule or any(selects(each["podSelector"], source) for each in rule["from"]))
        for policy in policies
        if selects(policy["podSelector"], target)
        for rule in policy["ingress"]
    )
