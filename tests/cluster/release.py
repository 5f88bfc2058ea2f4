"""One Helm release on a cluster, and a pod that is its client."""

import base64
import json
import random
import subprocess
from contextlib import contextmanager

from kvbaton.rpc.server import join_address
from tests.cluster.cluster import CHART, Cluster, eventually
from tests.cluster.models import ANSWER_TOKENS, wrong_tokens

NAME = Cluster.release
FAKE_GPU = "example.com/gpu"  # stands in for a GPU, so that the node can run out of them
# The fewest pods that make a release.
SMALL = {
    "tokenizer": {"replicas": 1, "maxReplicas": 1},
    "scheduler": {"replicas": 1},
    "tracing": {"jaeger": {"enabled": False}},
}
RECORDS = """
import grpc, os, sys
from kvbaton.v1 import records_pb2 as pb, records_pb2_grpc
stub = records_pb2_grpc.RecordsStub(grpc.insecure_channel(sys.argv[1]))
token = [("kvbaton-mesh-token", open(os.environ["KVBATON_MESH_TOKEN_FILE"]).readline().strip())]
if sys.argv[2:]:
    assert stub.Write(pb.WriteRequest(key="test", put={"a": sys.argv[2].encode()}), metadata=token).written
print(stub.Read(pb.ReadRequest(key="test"), metadata=token).fields["a"].decode(), end="")
"""


def revision(number):
    return {"model": {"name": "tiny", "volume": {"configMap": {"name": f"revision-{number}"}}}}


class HeldStream:
    """A long stream that the client pod keeps open."""

    def __init__(self, process):
        self._process = process

    def tokens(self):
        print(file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        assert line.startswith("["), line
        return json.loads(line)

    def goes_on(self):
        before = len(self.tokens())
        eventually("the held stream to go on", lambda: len(self.tokens()) > before + 50)


class Release:
    """Installs, upgrades and queries the release under test."""

    def __init__(self, cluster, images, model, prompts, answers):
        self.cluster = cluster
        self._images = images
        self._model = model
        self._prompts = prompts
        self._answers = answers
        self._values = []
        self.name = cluster.release
        self._client = f"{self.name}-client"
        self._pull = "Never" if cluster.local else "IfNotPresent"

    def install(self, values, *, chart=CHART, images=None):
        """Another chart and its images are for the install alone. An upgrade takes today's."""
        tools = {"image": self._images["tools"]}
        bundled = {"tracing": {"jaeger": tools}, "records": {"valkey": tools}}
        self._values = [self._image_values(self._images), bundled, values]
        if self.cluster.local:
            self.cluster.add_volume()
        self._helm("install", [*self._values, self._image_values(images or self._images)], True, chart)
        eventually("every pod", self.cluster.settled)
        self._start_client()

    def _image_values(self, images):
        repository, _, tag = images["services"].rpartition(":")
        return {"image": {"registry": repository.rpartition("/")[0], "tag": tag, "pullPolicy": self._pull}}

    def upgrade(self, values, *, keep=True, wait=True):
        """Unless the values are kept, the next upgrade takes them back."""
        self._helm("upgrade", [*self._values, values], wait)
        self._values += [values] if keep else []

    def _helm(self, verb, layers, wait, chart=CHART):
        if chart == CHART:  # the last release has no such setting, and always hands off
            layers = [{"scheduler": {"settings": {"handoff": "always"}}}, *layers]
        flags = [f"--set-json={path}={json.dumps(value)}" for each in layers for path, value in _leaves(each)]
        values = [
            f"--values={each}"
            for each in (chart / "examples/cpu-trial.yaml", CHART.parents[1] / "tests/cluster/values.yaml")
        ]
        self.cluster.helm(
            verb, self.name, chart, *values, *flags, *(["--wait"] if wait else []), "--timeout=10m"
        )

    def uninstall(self):
        """Also deletes the claim and the keys, so that the next install is a new one. Returns those that Helm kept."""
        pods = f"pod/{self._client}", f"pod/{self.name}-test"
        self.cluster.kubectl("delete", *pods, "--ignore-not-found", "--grace-period=1")
        self.cluster.helm("uninstall", self.name, "--ignore-not-found", "--wait")
        eventually("the pods to go", lambda: not self.cluster.pods(), 90)
        data = "persistentvolumeclaims,secrets", self.cluster.selector
        kept = [each["metadata"] for each in self.cluster.get(*data)["items"]]
        self.cluster.kubectl("delete", *data)
        return [each["name"] for each in kept if "deletionTimestamp" not in each]

    def keys(self):
        data = self.cluster.get(f"secret/{self.name}-keys")["data"]
        return {name: base64.b64decode(value).decode() for name, value in data.items()}

    def _start_client(self):
        key = {"secretKeyRef": {"name": f"{self.name}-keys", "key": "api-key"}}
        container = {
            "name": "client",
            "image": self._images["tools"],
            "imagePullPolicy": self._pull,
            "command": ["python", "/tools/load.py", self.name, json.dumps(self._prompts), str(ANSWER_TOKENS)],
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
        self.cluster.create(
            {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": self._client}, "spec": spec}
        )
        self.cluster.kubectl("wait", "--for=condition=Ready", f"pod/{self._client}", "--timeout=180s")

    def in_client(self, *command):
        return self.cluster.kubectl("exec", self._client, "--", *command)

    def ask(self, model, prompt, tokens):
        return json.loads(self.in_client("python", "/tools/ask.py", self.name, model, prompt, tokens))

    def workers(self):
        status = self.cluster.kubectl(
            "exec", f"deployment/{self.name}-tokenizer", "--", "kvbaton", "status", "--json"
        )
        return json.loads(status)["workers"]

    def replicas(self, *roles, kind="deployment"):
        return [self.cluster.get(f"{kind}/{self.name}-{each}")["spec"]["replicas"] for each in roles]

    def records(self, *new):
        """A test record as an API server reads it from each KV store, after the first has written `new`."""
        python = ["exec", f"deployment/{self.name}-tokenizer", "--", "python", "-c", RECORDS]
        return [
            self.cluster.kubectl(
                *python, join_address(pod["status"]["podIP"], 50051), *(() if index else new)
            )
            for index, pod in enumerate(self.cluster.pods("kvstore").values())
        ]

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
    def held_stream(self, host=None, prompt_tokens=8):
        """A stream that lasts for the whole block. It may not fail, and `transformers` checks its every token."""
        prompt = random.Random(0).choices(range(3, 300), k=prompt_tokens)
        command = self.cluster.kubectl_command(
            "exec",
            "--stdin",
            self._client,
            "--",
            "python",
            "/tools/hold.py",
            host or self.name,
            json.dumps(prompt),
        )
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
            stream = HeldStream(process)
            stream.goes_on()
            yield stream
            stream.goes_on()
            tokens = stream.tokens()
        wrong = wrong_tokens(self._model, prompt, tokens)
        print(f"a held stream of {len(tokens)} tokens: {wrong} wrong")
        assert not wrong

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
        assert not failed, failed
        assert set(given_by) == set(revisions)


def _leaves(values, prefix=""):
    for name, value in values.items():
        path = prefix + name.replace(".", "\\.")
        if isinstance(value, dict):
            yield from _leaves(value, f"{path}.")
        else:
            yield path, value
