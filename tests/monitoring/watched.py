"""A mesh with tenants, tiers and targets, and a real Prometheus that has the chart's rules and scrapes as it would."""

import json
import random
import shutil
import subprocess
import threading
import urllib.parse
import urllib.request
from contextlib import contextmanager, suppress

import yaml

from kvbaton.client import Client, RequestError
from testing.served import Served, free_port, wait_until
from tests.e2e.probes import ON_CPU
from tests.helm.rendering import render

TENANTS = "tenants: {agents: {keys: [agents]}, chat: {keys: [chat]}, trial: {keys: [trial], requests_per_minute: 5}}"
COMPONENTS = "kvstore", "scheduler", "prefill", "decode", "tokenizer"  # in the order of their ports
# Adaptive roles and pacing would follow this machine's timing.
FLAGS = (
    *ON_CPU,
    "--kv-tokens",
    2048,
    "--ttft-ms",
    20_000,
    "--tpot-ms",
    2000,
    "--no-adaptive-roles",
    "--no-pacing",
)


class Watched:
    def __init__(self, mesh, keys, rules, panels, url):
        self.mesh, self.keys, self.rules, self.panels, self.url = mesh, keys, rules, panels, url

    def get(self, path, **query):
        with urllib.request.urlopen(
            f"{self.url}/api/v1/{path}?{urllib.parse.urlencode(query)}", timeout=10
        ) as reply:
            return json.load(reply)["data"]

    def query(self, expression):
        return self.get("query", query=expression)["result"]

    def alerts(self):
        """Those whose condition holds, whether or not it has held for long enough, with their summaries."""
        return {
            each["labels"]["alertname"]: each["annotations"]["summary"]
            for each in self.get("alerts")["alerts"]
        }

    @contextmanager
    def traffic(self, *tenants, pause=0.05):
        """Each goes round conversations that together outgrow the pools."""
        stop = threading.Event()

        def send(tenant):
            chance = random.Random(tenant)
            histories = [chance.choices(range(5, 300), k=300) for _ in range(12)]
            with Client(self.mesh.address, api_key=tenant, resume_timeout=0) as client:
                while not stop.wait(chance.expovariate(1 / pause)):
                    with suppress(RequestError):
                        prompt = chance.choice(histories) + chance.choices(range(5, 300), k=40)
                        client.generate(prompt, max_tokens=chance.randint(4, 24), ignore_eos=True)

        threads = [threading.Thread(target=send, args=[tenant]) for tenant in tenants]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            stop.set()
            for thread in threads:
                thread.join()


@contextmanager
def watched(model, folder, *more_flags, more_targets=None):
    """`more_targets` are metrics ports by component."""
    rendered = render("--set=monitoring.alerts=true,monitoring.dashboard=true")
    rules = rendered["PrometheusRule", "llm-kvbaton"]["spec"]
    (dashboard,) = map(json.loads, rendered["ConfigMap", "dashboard"]["data"].values())
    first, url = free_port(), f"127.0.0.1:{free_port()}"
    ports = {name: first + index for index, name in enumerate(COMPONENTS)} | (more_targets or {})
    labels = {"namespace": "ns", "release": "llm-kvbaton", "endpoint": "metrics"}
    targets = [
        {"targets": [f"127.0.0.1:{port}"], "labels": labels | {"component": name, "pod": f"{name}-0"}}
        for name, port in ports.items()
    ]
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": ["rules.yaml"],
        "scrape_configs": [{"job_name": "kvbaton", "honor_labels": True, "static_configs": targets}],
    }
    (folder / "rules.yaml").write_text(yaml.dump(rules))
    (folder / "prometheus.yml").write_text(yaml.dump(config))
    (keys := folder / "keys.yaml").write_text(TENANTS)
    flags = (
        "--api-keys",
        keys,
        "--metrics-port",
        first,
        "--disk-cache",
        folder / "disk",
        "--outage-timeout",
        1,
    )
    with (
        Served(model, *FLAGS, *flags, *more_flags) as mesh,
        subprocess.Popen(
            [shutil.which("prometheus"), f"--web.listen-address={url}", "--log.level=warn"],
            cwd=folder,
            env={},
        ) as server,
    ):
        made = Watched(mesh, keys, rules["groups"][0]["rules"], dashboard["panels"], f"http://{url}")

        def scrapes():
            assert server.poll() is None, "Prometheus has refused the rules"
            with suppress(OSError):
                return len(made.query("up == 1")) == len(ports)

        try:
            wait_until(scrapes)
            yield made
        finally:
            server.terminate()
