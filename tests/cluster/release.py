"""One Helm release on a cluster, and a pod that is its client."""

import json
import random
import subprocess
from contextlib import contextmanager

from tests.cluster.cluster import CHART, eventually
from tests.cluster.models import ANSWER_TOKENS, wrong_tokens

NAME = "kvbaton"
FAKE_GPU = "example.com/gpu"  # stands in for a GPU, so that the node can run out of them
RECORDS = """
import grpc, os, sys
from kvbaton.v1 import records_pb2 as pb, records_pb2_grpc
stub = records_pb2_grpc.RecordsStub(grpc.insecure_channel(sys.argv[1]))
token = [("kvbaton-mesh-token", os.environ["KVBATON_MESH_TOKEN"])]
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

    def install(self, values):
        repository, _, tag = self._images["services"].rpartition(":")
        pull = "Never" if self.cluster.local else "IfNotPresent"
        image = {"registry": repository.rpartition("/")[0], "tag": tag, "pullPolicy": pull}
        tools = {"image": self._images["tools"]}
        self._values = [{"image": image, "tracing": {"jaeger": tools}, "records": {"valkey": tools}}, values]
        self._helm("install", self._values, wait=True)
        eventually("every pod", self.cluster.settled)
        self._start_client(pull)

    def upgrade(self, values, *, keep=True, wait=True):
        """Unless the values are kept, the next upgrade takes them back."""
        self._helm("upgrade", [*self._values, values], wait)
        self._values += [values] if keep else []

    def _helm(self, verb, layers, wait):
        flags = [f"--set-json={path}={json.dumps(value)}" for each in layers for path, value in _leaves(each)]
        values = [
            f"--values={each}"
            for each in (CHART / "examples/cpu-trial.yaml", CHART.parents[1] / "tests/cluster/values.yaml")
        ]
        self.cluster.helm(verb, NAME, CHART, *values, *flags, *(["--wait"] if wait else []), "--timeout=10m")

    def uninstall(self):
        """Also deletes the claim, so that the next metadata store is empty. Returns the claims that Helm kept."""
        self.cluster.kubectl(
            "delete", "pod/client", f"pod/{NAME}-test", "--ignore-not-found", "--grace-period=1"
        )
        self.cluster.helm("uninstall", NAME, "--ignore-not-found", "--wait")
        eventually("the pods to go", lambda: not self.cluster.pods(), 90)
        claims = "persistentvolumeclaims", f"--selector=app.kubernetes.io/instance={NAME}"
        kept = [each["metadata"] for each in self.cluster.get(*claims)["items"]]
        self.cluster.kubectl("delete", *claims)
        return [each["name"] for each in kept if "deletionTimestamp" not in each]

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

    def replicas(self, *roles):
        return [self.cluster.get(f"deployment/{NAME}-{each}")["spec"]["replicas"] for each in roles]

    def records(self, *new):
        """A test record as an API server reads it from each KV store, after the first has written `new`."""
        python = ["exec", f"deployment/{NAME}-tokenizer", "--", "python", "-c", RECORDS]
        return [
            self.cluster.kubectl(*python, f"{pod['status']['podIP']}:50051", *(() if index else new))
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
    def held_stream(self, host=NAME, prompt_tokens=8):
        """A stream that lasts for the whole block. It may not fail, and `transformers` checks its every token."""
        prompt = random.Random(0).choices(range(3, 300), k=prompt_tokens)
        command = self.cluster.kubectl_command(
            "exec", "--stdin", "client", "--", "python", "/tools/hold.py", host, json.dumps(prompt)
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
