"""Builds the product's images, and those that only this test needs, without a daemon or a registry."""

import os
import shutil
import ssl
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
RELEASED = "e3cebe2"
BASE = "localhost/kvbaton-test-base"


def buildah(*arguments, **options):
    done = subprocess.run(["nice", "buildah", *map(str, arguments)], check=True, text=True, **options)
    return done.stdout


def make_base(work):
    """Debian as debootstrap makes it, so that nothing is pulled."""
    if subprocess.run(["buildah", "inspect", "--type=image", BASE], capture_output=True).returncode == 0:
        return
    tree = work / "base"
    shutil.rmtree(tree, ignore_errors=True)
    subprocess.run(["nice", "debootstrap", "--variant=minbase", "bookworm", tree], check=True)
    shutil.rmtree(tree / "var/cache/apt/archives")
    container = buildah("from", "scratch", stdout=subprocess.PIPE).strip()
    buildah("add", container, tree, "/")
    buildah("config", "--env", "PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", container)
    buildah("commit", "--rm", container, BASE)
    shutil.rmtree(tree)


def pip_flags(work):
    """Let pip in a build find what pip finds here: the same index, authorities and folders of wheels."""
    listing = subprocess.check_output([sys.executable, "-m", "pip", "config", "list"], text=True)
    pairs = [
        line.split("=", 1) for line in sorted(listing.splitlines(), key=lambda line: line.startswith(":env:"))
    ]
    ours = {name.rpartition(".")[2]: value.strip("'") for name, value in pairs}
    theirs = {name: ours[name] for name in ("index-url", "find-links") if name in ours}
    theirs["cert"] = "/run/secrets/ca.crt"
    (work / "pip.conf").write_text("[global]\n" + "".join(f"{name} = {theirs[name]}\n" for name in theirs))
    authorities = ours.get("cert") or ssl.get_default_verify_paths().cafile
    folders = [each for each in ours.get("find-links", "").split() if os.path.isdir(each)]
    return [
        f"--secret=id=pip.conf,src={work / 'pip.conf'}",
        f"--secret=id=ca.crt,src={authorities}",
        *(f"--volume={each}:{each}:ro" for each in folders),
    ]


def build(work, registry, tag):
    """Returns the images by their short names."""
    make_base(work)
    names = {name: f"{registry}/kvbaton-{name}:{tag}" for name in ("services", "worker", "tools", "pause")}
    flags = ["build", "--layers", "--isolation=chroot", "--pull-never", *pip_flags(work)]
    for target in ("services", "worker"):
        buildah(*flags, f"--build-arg=BASE={BASE}", f"--target={target}", f"--tag={names[target]}", ROOT)

    context = work / "tools"
    shutil.rmtree(context, ignore_errors=True)
    shutil.copytree(ROOT / "tests/cluster/tools", context)
    for program in ("grpcurl", "jaeger-all-in-one", "valkey-server", "catatonit"):
        shutil.copy(shutil.which(program), context)
    for target in ("tools", "pause"):
        arguments = [f"--build-arg=SERVICES={names['services']}", f"--target={target}"]
        buildah(*flags, *arguments, f"--tag={names[target]}", context)
    return names


def build_released(work, images):
    """Returns the tree of the last release, and its two images: its code on the dependencies of today."""
    tree = work / "released"
    shutil.rmtree(tree, ignore_errors=True)
    tree.mkdir()
    archive = subprocess.check_output(["git", "archive", RELEASED], cwd=ROOT)
    subprocess.run(["tar", "--extract", f"--directory={tree}"], input=archive, check=True)
    flags = ["build", "--layers", "--isolation=chroot", "--pull-never", *pip_flags(work)]
    flags.append(f"--file={ROOT}/tests/cluster/tools/released.Dockerfile")
    names = {name: f"{images[name]}-released" for name in ("services", "worker")}
    for name, tag in names.items():
        buildah(*flags, f"--build-arg=IMAGE={images[name]}", f"--tag={tag}", tree)
    return tree, names
