"""Authorities and certificates, made by openssl, and folders that change as a mounted Secret does."""

import os
import subprocess
import tempfile
from pathlib import Path

NEW = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1"


def issue(folder, name):
    """The files of a Secret that cert-manager writes, under a new authority."""
    ca, ca_key, cert, key = (folder / f"{name}.{part}" for part in ("ca", "ca-key", "cert", "key"))
    leaf = "-subj /CN=mesh -addext subjectAltName=DNS:kvbaton -addext basicConstraints=CA:false"
    for flags in (
        ["-subj", f"/CN={name}", "-keyout", ca_key, "-out", ca],
        [*leaf.split(), "-CA", ca, "-CAkey", ca_key, "-keyout", key, "-out", cert],
    ):
        subprocess.run([*NEW.split(), *flags], check=True, capture_output=True)
    return {"cert": cert.read_bytes(), "key": key.read_bytes(), "ca": ca.read_bytes()}


def mount(folder, files):
    """Swap one link, as the kubelet does. Returns the settings that name the files."""
    folder.mkdir(exist_ok=True)
    version = Path(tempfile.mkdtemp(dir=folder))
    for name, data in files.items():
        (version / name).write_bytes(data)
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(f"..data/{name}")
    (folder / "..new").symlink_to(version.name)
    os.replace(folder / "..new", folder / "..data")
    return {f"mesh_{name}": str(folder / name) for name in files}
