"""Finds the examples in a folder of docs, and runs them against real servers."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import sklearn

from testing.served import Served
from tests.e2e.probes import ON_CPU, SMOLLM

PHOTOS = sorted((Path(sklearn.__file__).parent / "datasets" / "images").glob("*.jpg"))
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
# Tiny checkpoints for the examples that only need a kind of model.
STAND_INS = {"Qwen/Qwen3-0.6B": "text", "/models/base": "text", SMOLVLM: "vision"}


def blocks(page):
    """An earlier release's docs may lack the page."""
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.M | re.S) if page.exists() else []


def examples_by_server(docs):
    """For each model that the docs serve: its flags, and the examples that follow."""
    servers = {}
    for language, code in (
        blocks(docs / "features.md") + blocks(docs / "tools.md") + blocks(docs / "weights.md")
    ):
        if code.startswith("kvbaton serve"):
            _, _, model, *flags = shlex.split(code)
            examples = servers.setdefault(model, (flags, []))[1]
        else:
            examples.append((language, code))
    for page in ("api.md", "structured-output.md", "responses.md", "messages.md", "resuming.md"):
        servers[SMOLLM][1].extend(block for block in blocks(docs / page) if block[0] == "python")
    return servers


def install_processors(examples, folder):
    for _, code in examples:
        if code.startswith("# processors.py"):
            (folder / "processors.py").write_text(code)
            (info := folder / "processors-1.dist-info").mkdir()
            (info / "METADATA").write_text("Name: processors\nVersion: 1\n")
            (info / "entry_points.txt").write_text(
                "[kvbaton.logit_processors]\nno_echo = processors:no_echo\n"
            )


@contextmanager
def serving(name, model, flags, examples, checkpoints, folder):
    """Serve `model` as `name`, with the files that the examples read in `folder`."""
    install_processors(examples, folder)
    for target, source in (("poet", "a"), ("step-100", "retrained")):
        shutil.copytree(checkpoints / source, folder / "models" / target)
    flags = [flag.replace("/models", f"{folder}/models") for flag in flags]
    flags += ["--reasoning-parser", "none"] * (name in STAND_INS)  # a random model never ends a thought
    environment = {"PYTHONPATH": str(folder)}
    with Served(model, "--served-model-name", name, *flags, *ON_CPU, environment=environment) as mesh:
        yield mesh


def run(examples, mesh, folder, package=None):
    """With `package`, the client and the command line are those in that folder."""
    environment = os.environ | ({"PYTHONPATH": str(package)} if package else {})

    def python(*arguments):
        result = subprocess.run(
            [sys.executable, *arguments],
            cwd=folder,
            env=environment,
            capture_output=True,
            text=True,
            timeout=250,
        )
        assert result.returncode == 0 and result.stdout.strip(), (arguments, result.stderr)

    shutil.copy(PHOTOS[0], folder / "photo.jpg")
    scripts = []
    for at, (language, code) in enumerate([*examples, ("sh", "")]):
        code = code.replace("/models/", f"{folder}/models/").replace("http://127.0.0.1:8000", mesh.url)
        if language == "python" and not code.startswith("# processors.py"):
            scripts.append(f"example_{at}.py")
            (folder / scripts[-1]).write_text(code.replace("127.0.0.1:50051", mesh.address))
        elif language == "sh":
            if scripts:  # neighbouring examples share an interpreter, and so its imports
                python("-c", _RUN_SCRIPTS, json.dumps(scripts))
                scripts.clear()
            for line in code.splitlines():
                python("-m", *shlex.split(line), "--address", mesh.address)


_RUN_SCRIPTS = """
import contextlib, io, json, runpy, sys
for script in json.loads(sys.argv[1]):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(script)
    assert output.getvalue().strip(), f"{script} printed nothing"
    print(output.getvalue())
"""


def check_server(name, servers, checkpoints, folder, package=None):
    flags, examples = servers[name]
    assert examples
    model = checkpoints / STAND_INS[name] if name in STAND_INS else name
    with serving(name, model, flags, examples, checkpoints, folder) as mesh:
        run(examples, mesh, folder, package)
        if (
            name == "/models/base"
        ):  # pages still move over UCX, from a pool that was released and registered again
            before = mesh.workers()["decode-0"].pages_received
            assert mesh.client.generate(list(range(40)), max_tokens=3, ignore_eos=True).weight_version == "4"
            assert mesh.workers()["decode-0"].pages_received == before + 3
