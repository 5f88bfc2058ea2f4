"""Starts node.py in network, PID, mount and cgroup namespaces of its own, and takes it all away again.

As a program, it keeps such a cluster until it is interrupted, and `make test-cluster` uses that one meanwhile.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from tests.cluster.cluster import CHART, Cluster, eventually, run

KEPT = CHART.parents[1] / "build/cluster/kept"  # a link to the folder of a cluster that is being kept


def own_cgroups():
    """This process's folder in each mounted hierarchy."""
    paths = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    for _, mount, kind, options, *_ in map(str.split, Path("/proc/mounts").read_text().splitlines()):
        for controllers, path in paths.items():
            wanted = controllers.split(",")[0]
            if (kind == "cgroup" and wanted in options.split(",")) or (kind == "cgroup2" and not wanted):
                yield Path(mount + path)


class LocalCluster(Cluster):
    """A one-node cluster that runs on this machine for the length of the test."""

    local = True

    def __init__(self, state=None):
        self.state = state or Path(tempfile.mkdtemp(prefix="kvbaton-cluster-"))
        config = f"--kubeconfig={self.state}/super-admin.conf"
        self._kubectl = [config, f"--cache-dir={self.state}/cache"]
        self._helm = ["helm", config]
        self._cgroups = []
        self._process = None

    def start(self):
        for parent in own_cgroups():
            (group := parent / self.state.name).mkdir()
            self._cgroups.append(group)
            if (group / "cgroup.clone_children").exists():  # a version 1 cpuset starts out empty
                for file in group.glob("cpuset.[cm][pe][um]s"):
                    file.write_text((parent / file.name).read_text())

        def join_cgroups():
            for group in self._cgroups:
                (group / "cgroup.procs").write_text("0")

        namespaces = ["--net", "--pid", "--mount", "--cgroup", "--uts", "--ipc"]
        with open(self.state / "node.log", "w") as log:
            # The two death signals take the cluster down even if this process is killed.
            self._process = subprocess.Popen(
                [
                    *("setpriv", "--pdeathsig=KILL", "unshare", *namespaces, "--mount-proc", "--kill-child"),
                    *(sys.executable, Path(__file__).with_name("node.py"), self.state),
                ],
                stdout=log,
                stderr=log,
                preexec_fn=join_cgroups,
            )
        eventually(
            "the node's programs", lambda: self._check_alive() and (self.state / "coredns.pid").exists(), 60
        )
        (first,) = psutil.Process(self._process.pid).children()
        (self.state / "first.pid").write_text(str(first.pid))
        self.kubectl("wait", "--for=create", "node/node", "--timeout=120s")
        self.kubectl("wait", "--for=condition=Ready", "node/node", "--timeout=120s")

    @property
    def enter(self):
        return "nsenter", f"--target={(self.state / 'first.pid').read_text()}", "--net"

    def clear(self):
        """Take away what an earlier run has left in a kept cluster."""
        for each in json.loads(self.helm("list", "--all-namespaces", "--output=json")):
            self.for_release(each["name"], each["namespace"]).helm("uninstall", each["name"])
        for namespace in (self.namespace, self.other_namespace):
            self.kubectl("delete", "pods", "--all", "--grace-period=1", f"--namespace={namespace}")
            self.kubectl("delete", "namespace", namespace, "--ignore-not-found")
        self.kubectl("delete", "storageclasses,persistentvolumes", "--all")
        shutil.rmtree(self.state / "hub", ignore_errors=True)

    def _check_alive(self):
        assert self._process.poll() is None, (self.state / "node.log").read_text()
        return True

    def inside(self, *command):
        return run(*self.enter, "--mount", "--pid", *command)

    def load(self, image):
        """The images share most of their layers, and containerd gets each once."""
        layout, archive = self.state / "images", self.state / "image.tar"
        before = set(layout.glob("blobs/*/*"))
        run("nice", "buildah", "push", "--disable-compression", image, f"oci:{layout}:{image}")
        new = [each.relative_to(layout) for each in layout.glob("blobs/*/*") if each not in before]
        run("tar", "--create", f"--file={archive}", f"--directory={layout}", "oci-layout", "index.json", *new)
        self.inside("ctr", "--namespace=k8s.io", "images", "import", archive)
        archive.unlink()

    def offer(self, resource, count):
        """Give the node so many of a resource, as a device plugin would."""
        patch = json.dumps({"status": {"capacity": {resource: str(count)}}})
        self.kubectl("patch", "node/node", "--subresource=status", "--type=merge", f"--patch={patch}")
        eventually(
            resource, lambda: self.get("node/node")["status"]["allocatable"].get(resource) == str(count)
        )

    def add_volume(self):
        """A default StorageClass, and one more volume of it."""
        default = {"name": "local", "annotations": {"storageclass.kubernetes.io/is-default-class": "true"}}
        kind = {"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass"}
        manifest = kind | {"metadata": default, "provisioner": "kubernetes.io/no-provisioner"}
        self.kubectl("apply", "--filename=-", stdin=json.dumps(manifest))
        here = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": ["node"]}]}
        spec = {
            "storageClassName": "local",
            "accessModes": ["ReadWriteOnce"],
            "capacity": {"storage": "1Gi"},
            "local": {"path": tempfile.mkdtemp(prefix="volume-", dir=self.state)},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [here]}},
        }
        metadata = {"generateName": "volume-"}
        self.create({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": metadata, "spec": spec})

    def crash(self, program):
        """The node starts it again after a while."""
        self.inside("sh", "-c", 'kill -KILL "$0"', (self.state / f"{program}.pid").read_text())

    def stop(self):
        if self._process:
            self._process.kill()
            self._process.wait()
        groups = [Path(folder) for each in self._cgroups for folder, *_ in os.walk(each, topdown=False)]

        def empty():
            return not any((group / "cgroup.procs").read_text() for group in groups)

        eventually("the last of the cluster's processes to end", empty, 60)
        for group in groups:
            with suppress(FileNotFoundError):
                group.rmdir()
        shutil.rmtree(self.state)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    cluster = LocalCluster()
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        stack.callback(cluster.stop)
        cluster.start()
        KEPT.parent.mkdir(parents=True, exist_ok=True)
        KEPT.symlink_to(cluster.state)
        stack.callback(KEPT.unlink)
        print("Until Ctrl-C:", *cluster.kubectl_command("get", "pods"), flush=True)
        signal.pause()
