import subprocess
import sys
from collections import Counter

import pytest

from tests.simulation import bugs
from tests.simulation.run import simulate_all


def violations(results):
    return {result.seed: result.violation for result in results if result.violation}


def test_requests_survive_whatever_a_few_seeds_do():
    results = list(simulate_all(range(6), 100))
    assert not violations(results)
    counts = sum((result.counts for result in results), Counter())
    assert counts["requests"] == 600 and counts["failovers"] and counts["rooms_ended: success"]


@pytest.mark.slow
def test_a_seed_runs_the_same_way_in_another_interpreter():
    command = [sys.executable, "-m", "tests.simulation", "--runs=2", "--requests=60", "--jobs=1", "--verbose"]
    one, other = (
        subprocess.run(command, capture_output=True, text=True, check=True).stderr for _ in range(2)
    )
    assert one == other and "HANDED_OFF" in one


@pytest.mark.slow
def test_a_failure_replays_from_its_seed():
    bug = "endless-quarantine"
    found = next(each for each in simulate_all(range(100), 100, bug=bug) if each.violation)
    assert "quarantined" in found.violation
    assert list(simulate_all([found.seed], 100, bug=bug)) == [found]


@pytest.mark.slow
@pytest.mark.parametrize("bug", bugs.BUGS)
def test_a_planted_bug_is_found(bug):
    found = next(each for each in simulate_all(range(400), 150, bug=bug) if each.violation)
    assert bugs.BUGS[bug].symptom in found.violation
    assert not violations(simulate_all([found.seed], 150))


@pytest.mark.slow
@pytest.mark.parametrize("tenants", [False, True])
def test_requests_survive_many_seeds(tenants):
    assert not violations(simulate_all(range(100, 120), 300, tenants=tenants))
