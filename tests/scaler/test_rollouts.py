import pytest

from kvbaton.scaler.pods.rollouts import Pace, Role, summarise

STALLED = Role("decode", wanted=4, rolling=True, ready=2, waiting=3)
DONE = Role("prefill", wanted=1, rolling=False, ready=1)


def test_a_stalled_role_may_stop_one_old_pod():
    assert Pace().max_unavailable([STALLED, DONE]) == {"decode": 3, "prefill": 1}


@pytest.mark.parametrize(
    "roles",
    [
        [STALLED._replace(rolling=False), DONE],
        [STALLED._replace(changing=1), DONE],
        [STALLED, DONE._replace(changing=1)],
        [STALLED._replace(wanted=2, waiting=1), DONE],
        [STALLED._replace(wanted=1), DONE],
    ],
)
def test_others_keep_the_usual_pace(roles):
    assert set(Pace().max_unavailable(roles).values()) == {1}


def test_no_second_pod_goes_until_the_first_one_s_gpu_serves_again():
    pace = Pace()
    pace.max_unavailable([STALLED._replace(rolling=False), DONE])
    short = STALLED._replace(ready=1)
    assert pace.max_unavailable([short, DONE])["decode"] == 1
    assert pace.max_unavailable([short, DONE._replace(ready=2)])["decode"] == 4


def test_a_fleet_that_shrank_between_rollouts_is_not_waited_for():
    pace = Pace()
    pace.max_unavailable([DONE._replace(ready=9)])
    pace.max_unavailable([DONE])
    assert pace.max_unavailable([STALLED, DONE])["decode"] == 3


def test_pods_are_counted_by_what_they_do():
    def pod(phase="Running", deleted=None, **conditions):
        listed = [{"type": name, "status": str(status)} for name, status in conditions.items()]
        return {"metadata": {"deletionTimestamp": deleted}, "status": {"phase": phase, "conditions": listed}}

    deployment = {"metadata": {"name": "d"}, "spec": {"replicas": 4}, "status": {"replicas": 5}}
    pods = [pod(Ready=True), pod(deleted="now", Ready=True), pod(Ready=False), pod("Pending"), pod("Failed")]
    pods += [pod("Pending", PodScheduled=False)] * 2
    assert summarise(deployment, pods) == Role("d", 4, rolling=True, ready=1, waiting=2, changing=3)
