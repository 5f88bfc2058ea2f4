import asyncio

import pytest
from kubernetes.aio import client

from kvbaton.kube import relief
from kvbaton.kube.relief import Pod, Verdict, await_relief, judge


def pod(component, model="old", *, ready=True, leaving=False):
    return Pod(f"{model}-{component}", component, model, ready, leaving)


API_SERVER, DECODE, PREFILL = pod("tokenizer"), pod("decode", leaving=True), pod("prefill", leaving=True)
LOADING = pod("prefill", "new", ready=False)


@pytest.mark.parametrize(
    ("others", "verdict"),
    [
        ([API_SERVER, PREFILL], Verdict.STAY),
        ([API_SERVER, LOADING], Verdict.STAY),
        ([API_SERVER, pod("prefill", ready=False)], Verdict.STAY),
        ([pod("tokenizer", ready=False, leaving=True), pod("prefill", "new")], Verdict.STAY),
        ([pod("tokenizer", "new"), pod("prefill", "new")], Verdict.GO),
        ([API_SERVER, pod("prefill")], Verdict.GO),
        ([API_SERVER], Verdict.GO_IF_IT_LASTS),
    ],
)
def test_the_last_worker_stays_while_a_tokenizer_needs_it_and_relief_can_come(others, verdict):
    assert judge(DECODE.name, [DECODE, *others]) is verdict


def test_of_two_that_leave_one_frees_its_gpu():
    assert judge(PREFILL.name, [API_SERVER, DECODE, PREFILL]) is Verdict.GO_IF_IT_LASTS
    assert judge(PREFILL.name, [API_SERVER, DECODE._replace(ready=False), PREFILL]) is Verdict.STAY


@pytest.mark.parametrize("me", [pod("decode"), pod("decode", ready=False, leaving=True)])
def test_a_worker_that_is_restarted_or_not_serving_goes_at_once(me):
    assert judge(me.name, [me, API_SERVER, LOADING]) is Verdict.GO


@pytest.mark.parametrize(("status", "calls"), [(403, range(2, 3)), (500, range(4, 100))])
async def test_it_leaves_when_uninstalled_and_soon_when_it_cannot_tell(monkeypatch, status, calls):
    monkeypatch.setattr(relief, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(relief, "PATIENCE_SECONDS", 0.5)
    monkeypatch.setattr(relief, "_say", lambda _: None)
    made = []

    async def list_pods():
        made.append(True)
        if len(made) > 1:
            raise client.ApiException(status=status)
        return [DECODE, API_SERVER, LOADING]

    await asyncio.wait_for(await_relief(DECODE.name, list_pods), 10)
    assert len(made) in calls
