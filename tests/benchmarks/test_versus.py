import json
import sys

import psutil
import pytest

from benchmarks.versus import servers
from benchmarks.versus.__main__ import ALL_ROWS, main
from benchmarks.versus.table import table

# It answers every GET with 200, and leaves behind a child that ignores signals.
UNTIDY_SERVER = """
import http.server, signal, subprocess, sys
subprocess.Popen(["sh", "-c", "trap '' INT TERM; exec sleep 60"], start_new_session=True)
signal.signal(signal.SIGINT, signal.default_int_handler)
class Healthy(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
http.server.HTTPServer(("127.0.0.1", int(sys.argv[sys.argv.index("--port") + 1])), Healthy).serve_forever()
"""


@pytest.mark.slow
def test_every_row_is_measured_though_the_other_server_fails(tmp_path, capsys):
    earlier = {"fp8": {"long": {"ttft_ms": 950.0}}, "default": {"long": {"ttft_ms": 1.0}}}
    (path := tmp_path / "figures.json").write_text(json.dumps({"tiny": {"vllm": earlier}}))
    with pytest.raises(SystemExit, match="these failed: vllm default start") as exit:
        main(f"--shape tiny --servers vllm kvbaton --vllm false --json {path} --threads 1".split())
    assert "kvbaton" not in str(exit.value)
    figures = json.loads(path.read_text())["tiny"]
    assert tuple(figures["kvbaton"]["default"]) == ALL_ROWS
    assert figures["kvbaton"]["default"]["mixed"]["cached_tokens"] == 0
    agent = figures["kvbaton"]["default"]["agent"]
    assert agent["cached_tokens"] > 0.9 * agent["prompt_tokens"]
    assert figures["vllm"] == earlier | {"default": {}}
    assert "| TTFT of 32,000 tokens, FP8, ms | 950 |" in capsys.readouterr().out


def test_a_server_is_stopped_with_all_that_it_started():
    with servers.vllm([sys.executable, "-c", UNTIDY_SERVER], "tiny") as server:
        (child,) = psutil.Process(server.process.pid).children()
    assert server.process.poll() is not None
    assert not child.is_running() or child.status() == psutil.STATUS_ZOMBIE


def test_the_table_marks_losses():
    def rows(tpot, ttft, burst):
        return {
            "single": {"tpot_ms": tpot},
            "long": {"ttft_ms": ttft},
            "burst": {"tokens_per_second": burst},
        }

    results = {
        "kvbaton": {"default": rows(7.0, 1100, 15.0)},
        "vllm": {"default": rows(8.0, 1000, 10.0), "chunks": rows(1.0, 1, 12.0), "fp8": rows(1.0, 1, 30.0)},
    }
    printed = table("qwen3-8b", results)
    assert "| 8.00 | 7.00 | 0.88 | at most 0.80 | no |" in printed
    assert "| 1,000 | **1,100** | **1.10, lost** | at most 0.97 | no |" in printed
    assert "| 10.0 | 15.0 | 1.50 | at least 1.10 | yes |" in printed
    assert "| 8.00 | 7.00 | 0.88 | no slower | yes |" in table("qwen3.5-9b", results)
