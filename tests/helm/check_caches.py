"""The KV cache tiers: a worker's memory, its disk, and a Mooncake Store."""

import re
import subprocess
import sys
import urllib.request
from contextlib import ExitStack, closing, suppress
from functools import partial

import pytest

from kvbaton.worker.kv_tiers.mooncake import MooncakeStorage
from testing.served import free_ports, wait_until
from tests.helm.rendering import admits, container, each_helm, mounts, names, render, settings
from tests.worker.kv_tiers.mooncake_server import Server, needs_mooncake
from tests.worker.kv_tiers.pages import PAGE_BYTES, SCOPE, read, write

BUNDLED = "--set=worker.sharedCache.mooncake.enabled=true"


@pytest.mark.parametrize(
    ("values", "asked", "limit"),
    [
        ("layout=split", "32768Mi", "65536Mi"),
        ("decode.ranks.tp=2,decode.gpu.count=2,decode.memoryPerGpu=100Gi", "102400Mi", "204800Mi"),
        ("worker.settings.host-cache-gib=60", "65536Mi", "65536Mi"),
        ("worker.resources.requests.memory=8Gi", "8Gi", "65536Mi"),
        ("worker.resources.requests.memory=0.25Ti", "0.25Ti", "262144Mi"),
        ("worker.resources.limits.memory=6442450944", "6144Mi", 6442450944),
        ("worker.gpu.count=0", "8192Mi", None),
    ],
)
def test_a_worker_s_memory_covers_its_host_cache(values, asked, limit):
    resources = container(render(f"--set={values}"), "decode")["resources"]
    assert (resources["requests"]["memory"], resources["limits"].get("memory")) == (asked, limit)


def test_by_default_there_is_no_disk_or_shared_cache():
    rendered = render()
    assert settings(rendered, "decode").disk_cache is settings(rendered, "decode").shared_cache is None
    assert "/disk-cache" not in mounts(rendered, "decode")


@each_helm
def test_an_empty_dir_is_sized_and_requested_for_both_workers_of_a_pair(helm):
    disk = '--set-json=worker.diskCache={"volume": {"emptyDir": {}}, "gib": 1.5}'
    rendered = render(disk, "--set=layout=pair,worker.gpu.count=2", helm=helm)
    own = settings(rendered, "pair")
    assert own.disk_cache_gib == 1.5
    assert mounts(rendered, "pair")[own.disk_cache] == ({"emptyDir": {"sizeLimit": "3584Mi"}}, False)
    assert container(rendered, "pair")["resources"]["requests"]["ephemeral-storage"] == "3584Mi"


def test_all_workers_and_only_they_get_your_disk_and_your_store():
    url = "mooncake://master.kv:50051?protocol=rdma"
    rendered = render(f"--set=worker.diskCache.volume.hostPath.path=/nvme,worker.sharedCache.url={url}")
    for name in ("prefill", "decode"):
        own = settings(rendered, name)
        assert mounts(rendered, name)[own.disk_cache] == ({"hostPath": {"path": "/nvme"}}, False)
        assert own.shared_cache == url
    assert "/disk-cache" not in mounts(rendered, "tokenizer")
    assert "mooncake" not in names(rendered, "Deployment")


def test_only_workers_reach_mooncake_and_it_reaches_none_of_the_mesh():
    rendered = render(BUNDLED)
    everyone, workers = {None, *names(rendered, "Deployment")}, {"prefill", "decode"}

    def admitted(target, port):
        return {source for source in everyone if admits(rendered, source, target, port)}

    assert admitted("mooncake", 50051) == {*workers, "mooncake-store"}
    assert admitted("mooncake", 9003) == set()
    assert admitted("mooncake-store", 16000) == admitted("mooncake-store", 9090) == workers
    assert admitted("decode", 16000) == everyone - {None, "mooncake", "mooncake-store"}


def test_workers_and_store_nodes_call_the_master_s_service():
    rendered = render(BUNDLED)
    (port,) = rendered["Service", "mooncake"]["spec"]["ports"]
    master, store = f"llm-kvbaton-mooncake:{port['port']}", container(rendered, "mooncake-store")
    assert settings(rendered, "prefill").shared_cache == f"mooncake://{master}"
    assert {f"--master_server_address={master}", "--global_segment_size=32768MB"} <= set(store["args"])
    assert store["resources"]["requests"]["memory"] == store["resources"]["limits"]["memory"] == "33280Mi"


@needs_mooncake
def test_the_rendered_commands_pass_their_probes_and_keep_a_page():
    rendered = render(BUNDLED, "--set-json=worker.sharedCache.mooncake.stores.gib=0.1")
    ports = dict(zip(("50051", "50052", "9003", "9300"), map(str, free_ports(4)), strict=True))
    local = ports | {"$(POD_IP)": "127.0.0.1", "llm-kvbaton-mooncake": "localhost"}

    def here(text):
        return re.sub("|".join(map(re.escape, local)), lambda found: local[found[0]], str(text))

    def passes(probe, port):
        if "exec" in probe:
            command = [sys.executable, *map(here, probe["exec"]["command"][1:])]
            return subprocess.run(command, stderr=subprocess.DEVNULL).returncode == 0
        url = f"http://127.0.0.1:{port}{probe['httpGet']['path']}"
        with suppress(OSError), urllib.request.urlopen(url):
            return True

    with ExitStack() as stack:
        for name in ("mooncake", "mooncake-store"):
            own = container(rendered, name)
            (port,) = [here(each["containerPort"]) for each in own["ports"] if each["name"] == "health"]
            server = Server(int(port), *map(here, own["args"]))
            stack.callback(server.kill)
            server.start()
            wait_until(partial(passes, own["readinessProbe"], port), 20)
        url = here(settings(rendered, "decode").shared_cache)
        storage = stack.enter_context(closing(MooncakeStorage(url, "127.0.0.1", PAGE_BYTES)))
        storage.open(SCOPE)
        write(storage, [1])
        assert read(storage, [1, 2]) == [1]
