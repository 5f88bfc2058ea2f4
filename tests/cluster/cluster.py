"""kubectl and helm, bound to one namespace of one cluster."""

import json
import subprocess
import time
from pathlib import Path

CHART = Path(__file__).parents[2] / "helm/kvbaton"


class CommandError(Exception):
    """A command exited with a status other than 0."""


def run(*command, stdin=None):
    done = subprocess.run(list(map(str, command)), input=stdin, capture_output=True, text=True)
    if done.returncode:
        raise CommandError(f"{' '.join(map(str, command))[:400]}\n{done.stdout}{done.stderr}")
    return done.stdout


def eventually(what, condition, seconds=240):
    deadline, error = time.monotonic() + seconds, None
    while time.monotonic() < deadline:
        try:
            if result := condition():
                return result
        except CommandError as failure:
            error = failure
        time.sleep(2)
    raise AssertionError(f"waited {seconds} s for {what}") from error


class Cluster:
    """A Kubernetes cluster, reached through a kubeconfig context."""

    namespace = "kvbaton-test"
    local = False
    enter: tuple[str, ...] = ()  # goes before a command that must reach the cluster

    def __init__(self, context):
        self._kubectl = ["kubectl", f"--context={context}"]
        self._helm = ["helm", f"--kube-context={context}"]

    def kubectl_command(self, *arguments):
        return [*self.enter, *self._kubectl, f"--namespace={self.namespace}", *arguments]

    def kubectl(self, *arguments, stdin=None):
        return run(*self.kubectl_command(*arguments), stdin=stdin)

    def helm(self, *arguments, stdin=None):
        return run(*self.enter, *self._helm, f"--namespace={self.namespace}", *arguments, stdin=stdin)

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "--output=json"))

    def create(self, manifest):
        self.kubectl("create", "--filename=-", stdin=json.dumps(manifest))

    def pods(self, component=None):
        selector = f"app.kubernetes.io/component={component}" if component else "app.kubernetes.io/component"
        return {pod["metadata"]["name"]: pod for pod in self.get("pods", f"--selector={selector}")["items"]}

    def settled(self):
        """Whether every Deployment has just the pods that it wants, all current and ready."""
        wanted = 0
        for each in self.get("deployments")["items"]:
            status, replicas = each["status"], each["spec"]["replicas"]
            counts = {status.get(name, 0) for name in ("replicas", "updatedReplicas", "readyReplicas")}
            if counts != {replicas} or status.get("observedGeneration") != each["metadata"]["generation"]:
                return False
            wanted += replicas
        return len(self.pods()) == wanted
