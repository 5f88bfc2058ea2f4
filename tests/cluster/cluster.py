"""kubectl and helm, bound to one release in one namespace of one cluster."""

import copy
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

    namespace, other_namespace = "kvbaton-test", "kvbaton-test-other"
    release = "kvbaton"
    local = False
    enter: tuple[str, ...] = ()  # goes before a command that must reach the cluster

    def __init__(self, context):
        self._kubectl = [f"--context={context}"]
        self._helm = ["helm", f"--kube-context={context}"]

    def for_release(self, release, namespace=None):
        other = copy.copy(self)
        other.release, other.namespace = release, namespace or self.namespace
        return other

    @property
    def selector(self):
        return f"--selector=app.kubernetes.io/instance={self.release}"

    @property
    def kubectl_flags(self):
        return [*self._kubectl, f"--namespace={self.namespace}"]

    def kubectl_command(self, *arguments):
        return [*self.enter, "kubectl", *self.kubectl_flags, *arguments]

    def kubectl(self, *arguments, stdin=None):
        return run(*self.kubectl_command(*arguments), stdin=stdin)

    def helm(self, *arguments, stdin=None):
        return run(*self.enter, *self._helm, f"--namespace={self.namespace}", *arguments, stdin=stdin)

    def load(self, image):
        run("buildah", "push", image)

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "--output=json"))

    def create(self, manifest):
        self.kubectl("create", "--filename=-", stdin=json.dumps(manifest))

    def pods(self, component=None):
        selector = f"app.kubernetes.io/component={component}" if component else "app.kubernetes.io/component"
        return {
            pod["metadata"]["name"]: pod for pod in self.get("pods", f"{self.selector},{selector}")["items"]
        }

    def leftovers(self):
        """The release's objects, in any namespace or none, and any APIService of kvbaton's."""
        kinds = (
            "all,secrets,configmaps,roles,rolebindings,serviceaccounts,networkpolicies,poddisruptionbudgets"
        )
        kinds += ",clusterroles,clusterrolebindings,persistentvolumeclaims"
        shared = self.get("apiservices", "--selector=app.kubernetes.io/name=kvbaton")
        return self.get(kinds, "--all-namespaces", self.selector)["items"] + shared["items"]

    def settled(self):
        """Whether every Deployment and StatefulSet has just the pods that it wants, all current and ready."""
        wanted = 0
        for each in self.get("deployments,statefulsets", self.selector)["items"]:
            status, replicas = each["status"], each["spec"]["replicas"]
            counts = {status.get(name, 0) for name in ("replicas", "updatedReplicas", "readyReplicas")}
            if counts != {replicas} or status.get("observedGeneration") != each["metadata"]["generation"]:
                return False
            wanted += replicas
        return len(self.pods()) == wanted
