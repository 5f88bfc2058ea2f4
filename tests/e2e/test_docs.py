"""The manual's examples run against real servers, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from tests.e2e.examples import check_server, examples_by_server
from tests.e2e.probes import SMOLLM

ROOT = Path(__file__).parents[2]
SERVERS = examples_by_server(ROOT / "docs")
# The examples for the others run in tests/mesh/test_examples.py, without the cost of starting processes.
AS_PROCESSES = [name for name, (flags, _) in SERVERS.items() if flags and name != SMOLLM]


@pytest.mark.parametrize("name", [*AS_PROCESSES, pytest.param(SMOLLM, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_the_examples_run(name, checkpoints, tmp_path):
    check_server(name, SERVERS, checkpoints, tmp_path)


def test_every_link_leads_to_a_file_and_a_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = []
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
