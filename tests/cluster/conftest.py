"""`make test-cluster` runs the check_*.py files here, which plain pytest does not collect.

They are the life of one release, in order: each check starts from where the last one ended.
"""

import os
import secrets
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.cluster import images as builder
from tests.cluster.cluster import Cluster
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
        for name in ("services", "worker", "tools"):
            builder.buildah("push", images[name])
    else:
        from tests.cluster.local import LocalCluster

        cluster = LocalCluster()
        request.addfinalizer(cluster.stop)  # which fails if any process is left
        cluster.start(images.values())
    # This fails if it exists, and then it is not ours to delete.
    cluster.kubectl("create", "namespace", cluster.namespace)
    yield cluster
    if CONTEXT:
        cluster.kubectl("delete", "namespace", cluster.namespace)


@pytest.fixture(scope="session")
def revisions(tmp_path_factory):
    from tests.cluster.models import save_revision

    folders = [tmp_path_factory.mktemp("model") for _ in range(2)]
    return {folder: save_revision(folder, number) for number, folder in enumerate(folders)}


@pytest.fixture(scope="session")
def release(cluster, images, revisions):
    from tests.cluster.models import clear_cases
    from tests.cluster.release import Release

    for number, folder in enumerate(revisions):
        cluster.kubectl("create", "configmap", f"revision-{number}", f"--from-file={folder}")
    release = Release(cluster, images, next(iter(revisions.values())), *clear_cases(revisions.values()))
    yield release
    release.uninstall()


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
            subprocess.run(cluster.kubectl_command(*arguments), stdout=file, stderr=file)
