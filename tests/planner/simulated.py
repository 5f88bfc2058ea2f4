"""A worker with round figures, and short ways to deploy it."""

from dataclasses import replace

from kvbaton.cluster.step_costs import Division, StepCosts
from kvbaton.loadgen import Targets
from kvbaton.planner.deployment import Deployment, Layout, WorkerSpec

COSTS = StepCosts(((1, 0.005), (128, 0.006), (256, 0.008), (4096, 0.088)), pair=1e-9, context=5e-8)
DIVISIONS = (
    Division(32, ((1, 0.011), (256, 0.028)), 1e-7, 0.85),
    Division(64, ((1, 0.007), (256, 0.015)), 6e-8, 0.65),
)
WORKER = WorkerSpec(COSTS, kv_tokens=300_000, token_bytes=100_000)
UNIFIED, SPLIT = Layout(unified=1), Layout(prefill=1, decode=1)


def deploy(layout=UNIFIED, *, link=50e9, ttft_ms=None, tpot_ms=None, **worker):
    return Deployment(replace(WORKER, **worker), layout, Targets(ttft_ms, tpot_ms), link)
