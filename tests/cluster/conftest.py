"""`make test-cluster` runs the check_*.py files here, which plain pytest does not collect.

Each check starts from where the last one ended. The first three files are the life of one release, and each later
file installs its own.
"""

import os
import secrets
import shutil
import subprocess
from functools import partial
from pathlib import Path

import pytest

from tests.cluster import images as builder
from tests.cluster.cluster import Cluster
from tests.cluster.local import KEPT, LocalCluster
from tests.cluster.restarts import Restarts

CONTEXT, REGISTRY = os.environ.get("CLUSTER_CONTEXT"), os.environ.get("CLUSTER_REGISTRY")
OUTPUT = Path(__file__).parents[2] / "build/cluster"
DEBIAN = {
    "buildah": "buildah",
    "debootstrap": "debootstrap",
    "catatonit": "catatonit",
    "chromium": "chromium",
}
DEBIAN_FOR_NODE = {
    "containerd": "containerd",
    "runc": "runc",
    "nft": "nftables",
    "ip": "iproute2",
    "/usr/lib/cni/ptp": "containernetworking-plugins",
}


@pytest.fixture(scope="session")
def output():
    OUTPUT.mkdir(parents=True, exist_ok=True)
    return OUTPUT


@pytest.fixture(scope="session")
def images(output):
    if bool(CONTEXT) != bool(REGISTRY):
        pytest.exit("CONTEXT and REGISTRY go together: your cluster must be able to pull the images", 1)
    if os.geteuid():
        pytest.exit("building the images and running a node take root", 1)
    needed = DEBIAN if CONTEXT else DEBIAN | DEBIAN_FOR_NODE
    if missing := [package for program, package in needed.items() if not shutil.which(program)]:
        pytest.exit(f"first run: apt-get install {' '.join(missing)}", 1)
    if CONTEXT:
        return builder.build(output, REGISTRY, f"test-{secrets.token_hex(4)}")
    return builder.build(output, "localhost", "test")


@pytest.fixture(scope="session")
def cluster(images, request):
    if CONTEXT:
        cluster = Cluster(CONTEXT)
    elif KEPT.exists():
        cluster = LocalCluster(KEPT.resolve())
        cluster.clear()
    else:
        cluster = LocalCluster()
        request.addfinalizer(cluster.stop)  # which fails if any process is left
        cluster.start()
    for image in images.values():
        cluster.load(image)
    for namespace in (cluster.namespace, cluster.other_namespace):
        # This fails if it exists, and then it is not ours to delete.
        cluster.kubectl("create", "namespace", namespace)
        if CONTEXT:
            request.addfinalizer(partial(cluster.kubectl, "delete", "namespace", namespace))
    return cluster


@pytest.fixture(scope="session")
def revisions(tmp_path_factory):
    from tests.cluster.models import save_revision

    folders = [tmp_path_factory.mktemp("model") for _ in range(2)]
    return {folder: save_revision(folder, number) for number, folder in enumerate(folders)}


@pytest.fixture(scope="session")
def new_release(cluster, images, revisions):
    """Makes a `Release` of a name, and of a namespace if it is not the usual one."""
    from tests.cluster.models import clear_cases
    from tests.cluster.release import Release

    for namespace in (cluster.namespace, cluster.other_namespace):
        for number, folder in enumerate(revisions):
            configmap = "configmap", f"revision-{number}", f"--from-file={folder}"
            cluster.kubectl("create", *configmap, f"--namespace={namespace}")
    cases, made = clear_cases(revisions.values()), []

    def make(*where):
        made.append(Release(cluster.for_release(*where), images, next(iter(revisions.values())), *cases))
        return made[-1]

    yield make
    if CONTEXT:
        for release in made:
            release.uninstall()


@pytest.fixture(scope="session")
def release(cluster, new_release):
    return new_release(cluster.release)


@pytest.fixture(scope="session")
def restarts(cluster):
    restarts = Restarts(cluster)
    yield restarts
    restarts.stop()


@pytest.fixture(autouse=True)
def no_restart(restarts):
    yield
    assert not restarts.take()


@pytest.fixture(autouse=True)
def logs(cluster, output, request):
    """Keeps what the pods said and what happened to them, for when a check fails."""
    yield
    selector = "--selector=app.kubernetes.io/name=kvbaton"
    with open(output / f"{request.node.name}.log", "w") as file:
        for arguments in (
            ["get", "pods,hpa,events"],
            ["logs", selector, "--prefix", "--tail=200", "--ignore-errors"],
        ):
            for namespace in (cluster.namespace, cluster.other_namespace):
                command = cluster.kubectl_command(*arguments, f"--namespace={namespace}")
                subprocess.run(command, stdout=file, stderr=file)
