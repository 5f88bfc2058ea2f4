"""Every panel has data, and every alert is quiet on a healthy mesh and notices its fault. The checks run in order."""

import math
import os
import signal
from contextlib import suppress

import prometheus_client
import pytest

from kvbaton.worker import metrics
from testing.served import wait_until
from tests.monitoring.watched import watched


@pytest.fixture(scope="module")
def fleet(tiny, tmp_path_factory):
    """This process has a worker's metrics too, for the faults that cannot be caused from outside."""
    server, _ = prometheus_client.start_http_server(0, "127.0.0.1")
    with watched(
        tiny, tmp_path_factory.mktemp("prometheus"), more_targets={"unified": server.server_port}
    ) as fleet:
        fleet.raised = set()
        yield fleet
    server.shutdown()


def raises(fleet, *names, meanwhile=lambda: None):
    """Returns their summaries."""
    assert fleet.alerts().keys().isdisjoint(names)
    wait_until(lambda: meanwhile() or fleet.alerts().keys() >= set(names))
    fleet.raised.update(names)
    return " ".join(map(fleet.alerts().get, names))


def test_a_healthy_mesh_raises_no_alert(fleet):
    with fleet.traffic("agents", "chat"):
        wait_until(lambda: fleet.query('sum(increase(kvbaton_requests_total{outcome="length"}[1m])) > 100'))
    assert not fleet.alerts()
    (group,) = fleet.get("rules")["groups"]
    assert [each["health"] for each in group["rules"]] == ["ok"] * len(fleet.rules)


def test_a_tenant_at_its_limit_is_no_fault_of_the_fleet(fleet):
    with fleet.traffic("trial", "chat"):
        assert "trial keeps reaching its requests_per_minute" in raises(fleet, "KvbatonTenantLimited")
    assert list(fleet.alerts()) == ["KvbatonTenantLimited"]


def test_every_panel_has_data_and_the_labels_of_its_legend(fleet):
    def has_data(target):
        series = [each for each in fleet.query(target["expr"]) if math.isfinite(float(each["value"][1]))]
        labels = [part.partition("}}")[0] for part in target["legendFormat"].split("{{")[1:]]
        return series and all(label in each["metric"] for each in series for label in labels)

    # The scaler runs only in Kubernetes.
    targets = [
        each for panel in fleet.panels for each in panel["targets"] if "kvbaton_demand" not in each["expr"]
    ]
    assert len(targets) > 25 and [each["expr"] for each in targets if not has_data(each)] == []
    hits = fleet.query("sum by (tier) (rate(kvbaton_cache_hit_tokens_total[2m])) > 0")
    assert {each["metric"]["tier"] for each in hits} >= {"pool", "host"}


def test_faults_that_a_worker_reports(fleet):
    def fail():
        metrics.LEAKED.set(1)
        metrics.CHECKSUM_MISMATCHES.inc()
        metrics.CACHE_FAILURES.labels("disk").inc()
        metrics.TRANSFER_BYTES.labels("tcp").inc()

    names = "KvbatonLeak", "KvbatonDamagedPages", "KvbatonCacheFails", "KvbatonSlowTransport"
    summaries = raises(fleet, *names, meanwhile=fail)
    assert "The disk cache" in summaries and "unified-0 reads pages by tcp" in summaries


def test_a_bad_file_of_keys(fleet):
    good = fleet.keys.read_text()
    assert "tokenizer-0" in raises(
        fleet, "KvbatonKeysRejected", meanwhile=lambda: fleet.keys.write_text("[") and None
    )
    fleet.keys.write_text(good)
    wait_until(lambda: "KvbatonKeysRejected" not in fleet.alerts())


def test_paused_workers_leave_a_queue(fleet):
    fleet.mesh.client.pause_generation()
    with fleet.traffic("chat"):
        try:
            raises(fleet, "KvbatonQueueStays")
        finally:
            fleet.mesh.client.continue_generation()


def test_without_workers_requests_fail_and_miss_their_targets(fleet):
    workers = [pid for name, pid in fleet.mesh.pids().items() if name in ("prefill-0", "decode-0")]
    names = "KvbatonNoWorker", "KvbatonRequestsFail", "KvbatonTenantRefused", "KvbatonTargetsMissed"

    def send(number):
        for pid in workers:
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    with fleet.traffic(*["agents"] * 16):
        try:
            assert "requests of agents" in raises(fleet, *names, meanwhile=lambda: send(signal.SIGSTOP))
        finally:
            send(signal.SIGCONT)


def test_no_alert_was_left_out(fleet):
    assert fleet.raised == {each["alert"] for each in fleet.rules}
