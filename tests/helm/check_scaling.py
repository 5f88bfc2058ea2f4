import pytest

from kvbaton.scaler.demand import ACTIVE, DECODE_WORKERS, PREFILL_WORKERS, WORKERS
from tests.helm.rendering import each_helm, names, render, settings

TARGETS = "--set=targets.ttftMs=1000,targets.tpotMs=25"
MODES = {
    "builtin": "--set=autoscaling.mode=builtin",
    "adapter": "--set=autoscaling.mode=adapter",
    "keda": "--set=autoscaling.mode=keda,autoscaling.prometheusUrl=http://prometheus",
}


def signals(rendered, name):
    """What scales a Deployment, with the target for one pod."""
    if scaled := rendered.get(("ScaledObject", name)):
        triggers = [each["metadata"] for each in scaled["spec"]["triggers"]]
        return {each["query"].removeprefix("max(").partition("{")[0]: each["threshold"] for each in triggers}
    metrics = [each["external"] for each in rendered["HorizontalPodAutoscaler", name]["spec"]["metrics"]]
    return {each["metric"]["name"]: each["target"]["averageValue"] for each in metrics}


@each_helm
def test_the_targets_reach_every_service_that_uses_them(helm):
    rendered = render("--set=targets.ttftMs=1000", "--set-json=targets.tpotMs=12.5", helm=helm)
    for name in names(rendered, "Deployment") - {"kvstore"}:
        assert (settings(rendered, name).ttft_ms, settings(rendered, name).tpot_ms) == (1000, 12.5)
    assert settings(render("--set=targets.tpotMs=25", helm=helm), "scheduler").ttft_ms is None


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ("split", {"prefill": {PREFILL_WORKERS: "1"}, "decode": {DECODE_WORKERS: "1"}}),
        ("unified", {"unified": {WORKERS: "1"}}),
        ("pair", {"pair": {WORKERS: "1"}}),
        ("pair,worker.gpu.count=2", {"pair": {WORKERS: "2"}}),
        ("pair,worker.gpu.count=2,worker.ranks.tp=2", {"pair": {WORKERS: "1"}}),
    ],
)
def test_with_targets_pods_follow_the_workers_that_are_needed(mode, layout, expected):
    rendered = render(TARGETS, MODES[mode], f"--set=layout={layout}")
    assert {name: signals(rendered, name) for name in expected} == expected


@each_helm
@pytest.mark.parametrize(
    ("values", "share"),
    [
        ("decode.maxReplicas=12", 0.25),
        ("scheduler.settings.adaptive-roles=false", None),
        ("scheduler.settings.handoff=always", None),
        ("prefill.ranks.pp=2,prefill.gpu.count=2", None),
    ],
)
def test_pods_follow_the_mix_only_where_roles_cannot(helm, values, share):
    assert settings(render(TARGETS, f"--set={values}", helm=helm), "scaler").prefill_share == share


@each_helm
@pytest.mark.parametrize("mode", MODES)
def test_either_the_scaler_or_keda_takes_workers_to_zero(helm, mode):
    values = "--set=worker.replicas=0,autoscaling.idleSeconds=60,prefill.startupSeconds=2000"
    rendered = render(values, MODES[mode], helm=helm)
    assert settings(rendered, "tokenizer").cold_start_timeout > 2000
    scaler = settings(rendered, "scaler")
    rules = [
        each for each in rendered["Role", "scaler"]["rules"] if each["resources"] == ["deployments/scale"]
    ]
    allowed = [name for each in rules for name in each["resourceNames"]]
    for role in ("prefill", "decode"):
        assert "replicas" not in rendered["Deployment", role]["spec"]
        if mode == "keda":
            spec = rendered["ScaledObject", role]["spec"]
            assert (spec["minReplicaCount"], spec["cooldownPeriod"]) == (0, 60)
            assert ACTIVE in signals(rendered, role) and not (rules or scaler.deployments)
        else:
            assert rendered["HorizontalPodAutoscaler", role]["spec"]["minReplicas"] == 1
            assert (scaler.idle_seconds, scaler.startup_seconds) == (60, 2000)
            assert allowed == scaler.deployments.split(",")
            assert f"llm-kvbaton-{role}" in allowed


def test_requests_are_held_only_where_workers_scale_to_zero():
    usual = render()
    assert not (settings(usual, "tokenizer").cold_start_timeout or settings(usual, "scaler").idle_seconds)
    own = render("--set=worker.replicas=0,tokenizer.settings.cold-start-timeout=90")
    assert settings(own, "tokenizer").cold_start_timeout == 90
