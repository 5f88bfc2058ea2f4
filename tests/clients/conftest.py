"""Real clients against a real server. `make test-clients` installs them, and makes the network namespace."""

import os
import subprocess

import pytest

CACHE_HITS = "cache hits"


@pytest.fixture
def home(tmp_path):
    (folder := tmp_path / "home").mkdir()
    return folder


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "project").mkdir()
    return folder


@pytest.fixture
def run(home, project):
    """Runs a client in `project` with no environment but these variables, and returns its output."""

    def run(*command, **variables):
        environment = {"HOME": str(home), "PATH": os.environ["CLIENT_PATH"]} | variables
        result = subprocess.run(
            command,
            cwd=project,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=240,
        )
        print(result.stdout[-20_000:], result.stderr[-20_000:], sep="\n")
        assert result.returncode == 0
        return result.stdout

    return run


def pytest_terminal_summary(terminalreporter):
    reports = [each for outcome in ("passed", "failed") for each in terminalreporter.getreports(outcome)]
    rows = [
        (each.head_line, value)
        for each in reports
        for name, value in each.user_properties
        if name == CACHE_HITS
    ]
    if rows:
        terminalreporter.section("prompt tokens of each turn, and the share that was cached")
    for name, turns in rows:
        cells = "".join(f"{tokens:8} {cached / tokens:6.1%}" for tokens, cached in turns)
        terminalreporter.line(f"{name:58}{cells}")
