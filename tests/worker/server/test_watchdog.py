import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import asyncio, logging, sys, time
from tests.mesh.rig import Rig

async def main():
    rig = await Rig().start("u1", step_timeout=1)
    await rig.read(rig.submit(10, 20))
    if sys.argv[1] == "step":
        rig.workers["u1"].model.gate.clear()
        rig.submit(10)
        await asyncio.sleep(20)
    elif sys.argv[1] == "loop":
        time.sleep(20)
    else:
        prefill, decode = await rig.add("p1"), await rig.add("d1")
        await rig.kill("u1")
        await asyncio.sleep(0.5)
        setattr(*{"sending": (prefill.model, "read"), "receiving": (decode.model, "write")}[sys.argv[1]], None)
        await rig.read(rig.submit())

logging.basicConfig()
asyncio.run(main())
"""


@pytest.mark.parametrize(
    ("stuck", "words"),
    [
        (
            "step",
            [
                "a step has been stuck",
                "batch in flight: 'r2' 10 tokens from 0",
                "pool: 3 pages held",
                "in launch",
            ],
        ),
        ("loop", ["the event loop has been stuck", "in main"]),
        ("sending", ["background work failed; exiting", "TypeError"]),
        ("receiving", ["background work failed; exiting", "TypeError"]),
    ],
)
def test_a_stuck_engine_or_a_broken_transfer_loop_says_where_and_ends_its_process(stuck, words):
    root = Path(__file__).parents[3]
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT, stuck], cwd=root, capture_output=True, text=True, timeout=60
    )
    assert result.returncode == 1
    assert [word for word in words if word not in result.stderr] == []
