"""One Helm release on a cluster, and a pod that is its client."""

import json
from contextlib import contextmanager

from tests.cluster.cluster import CHART, eventually
from tests.cluster.models import ANSWER_TOKENS

NAME = "kvbaton"


class Release:
    def __init__(self, cluster, images, prompts, answers):
        self.cluster = cluster
        self._images = images
        self._prompts = prompts
        self._answers = answers
        self._values = []

    def install(self, values):
        repository, _, tag = self._images["services"].rpartition(":")
        pull = "Never" if self.cluster.local else "IfNotPresent"
        image = {"registry": repository.rpartition("/")[0], "tag": tag, "pullPolicy": pull}
        self._values = []
        self._helm(
            "install", {"image": image, "tracing": {"jaeger": {"image": self._images["tools"]}}}, values
        )
        eventually("every pod", self.cluster.settled)
        self._start_client(pull)

    def upgrade(self, values):
        self._helm("upgrade", values)

    def _helm(self, verb, *more):
        self._values += more
        flags = [
            f"--set-json={path}={json.dumps(value)}" for each in self._values for path, value in _leaves(each)
        ]
        values = [
            f"--values={each}"
            for each in (CHART / "examples/cpu-trial.yaml", CHART.parents[1] / "tests/cluster/values.yaml")
        ]
        self.cluster.helm(verb, NAME, CHART, *values, *flags, "--wait", "--timeout=10m")

    def uninstall(self):
        self.cluster.kubectl("delete", "pod/client", "--ignore-not-found", "--grace-period=1")
        self.cluster.helm("uninstall", NAME, "--ignore-not-found", "--wait")
        eventually("the pods to go", lambda: not self.cluster.pods(), 90)

    def _start_client(self, pull):
        key = {"secretKeyRef": {"name": f"{NAME}-keys", "key": "api-key"}}
        container = {
            "name": "client",
            "image": self._images["tools"],
            "imagePullPolicy": pull,
            "command": ["python", "/tools/load.py", NAME, json.dumps(self._prompts), str(ANSWER_TOKENS)],
            "env": [{"name": "KVBATON_API_KEY", "valueFrom": key}],
            "resources": {"requests": {"cpu": "100m"}},
            "readinessProbe": {"exec": {"command": ["cat", "/tmp/running"]}},
        }
        container["securityContext"] = {
            "runAsNonRoot": True,
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        }
        spec = {"restartPolicy": "Never", "containers": [container]}
        self.cluster.create({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "client"}, "spec": spec})
        self.cluster.kubectl("wait", "--for=condition=Ready", "pod/client", "--timeout=180s")

    def in_client(self, *command):
        return self.cluster.kubectl("exec", "client", "--", *command)

    def ask(self, model, prompt, tokens):
        return json.loads(self.in_client("python", "/tools/ask.py", NAME, model, prompt, tokens))

    def workers(self):
        status = self.cluster.kubectl(
            "exec", f"deployment/{NAME}-tokenizer", "--", "kvbaton", "status", "--json"
        )
        return json.loads(status)["workers"]

    def metric(self, pod, name):
        """The sum of a pod's samples of that name."""
        page = self.cluster.kubectl(
            "get", f"--raw=/api/v1/namespaces/{self.cluster.namespace}/pods/{pod}:9090/proxy/metrics"
        )
        return sum(
            float(line.split()[-1]) for line in page.splitlines() if line.partition("{")[0].split()[0] == name
        )

    def set_streams(self, count):
        self.in_client("sh", "-c", f"echo {count} >/tmp/next && mv /tmp/next /tmp/streams")

    def outcomes(self):
        return [
            json.loads(line)
            for line in self.in_client("cat", "/tmp/log").splitlines(True)
            if line[-1] == "\n"
        ]

    def await_more_streams(self, count=4):
        before = len(self.outcomes())
        eventually("more streams to end", lambda: len(self.outcomes()) >= before + count)

    @contextmanager
    def under_load(self, streams, revisions=(0,)):
        """No stream may fail, and each must be the whole answer of one of these revisions. Each must occur."""
        self.in_client("sh", "-c", ": >/tmp/log")
        self.set_streams(streams)
        try:
            self.await_more_streams(1)
            yield
            self.await_more_streams()
        finally:
            self.set_streams(0)
        eventually("the last streams", lambda: self.in_client("cat", "/tmp/running") == "0")
        outcomes = self.outcomes()
        failed = [each for each in outcomes if "error" in each]
        given_by = [
            next(
                (number for number in revisions if each["tokens"] == self._answers[number][each["prompt"]]),
                None,
            )
            for each in outcomes
            if "error" not in each
        ]
        longest = max(each["ended"] - each["began"] for each in outcomes)
        print(
            f"{len(outcomes)} streams of up to {longest:.0f} s: {len(failed)} failed, {given_by.count(None)} changed"
        )
        assert not failed
        assert set(given_by) == set(revisions)


def _leaves(values, prefix=""):
    for name, value in values.items():
        path = prefix + name.replace(".", "\\.")
        if isinstance(value, dict):
            yield from _leaves(value, f"{path}.")
        else:
            yield path, value
