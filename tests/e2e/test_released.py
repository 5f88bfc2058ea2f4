"""Programs that follow the last release's docs keep working, with its client and with today's."""

import subprocess
import sys

import pytest

from tests.e2e.examples import check_server, examples_by_server
from tests.e2e.test_docs import ROOT

RELEASE = "e3cebe2b2b9d237cca8758ea5aa3a2b06aec2532"
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.check_output(["git", "archive", RELEASE, "docs", "kvbaton"], cwd=ROOT)
    subprocess.run(["tar", "x"], input=archive, cwd=folder, check=True)
    where = [sys.executable, "-P", "-c", "import kvbaton.client as client; print(client.__file__)"]
    assert subprocess.check_output(where, env={"PYTHONPATH": str(folder)}, text=True).startswith(str(folder))
    return folder


@pytest.mark.timeout(900)
@pytest.mark.parametrize("client", ["released", "current"])
def test_the_released_examples_run_unchanged(release, client, checkpoints, tmp_path_factory):
    servers = examples_by_server(release / "docs")
    assert len(servers) == 6
    for name in servers:
        folder = tmp_path_factory.mktemp("examples")
        check_server(name, servers, checkpoints, folder, release if client == "released" else None)
