"""What operators and clients see of one running mesh."""

import json
import re
import secrets
import time

import grpc
import openai
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from kvbaton.client import RequestError, request
from kvbaton.v1.inference_pb2_grpc import InferenceStub
from testing.oracle import greedy
from testing.served import Served, metrics, wait_until
from tests.e2e.probes import ON_CPU, attributes, kvbaton

STAGES = {
    "kvbaton-tokenizer": {"tokenize", "dispatch"},
    "kvbaton-scheduler": {"schedule"},
    "kvbaton-kvstore": {"room"},
    "kvbaton-prefill": {
        "prefill_bootstrap",
        "prefill_waiting",
        "prefill_forward",
        "prefill_transfer_kv_cache",
    },
    "kvbaton-decode": {"decode_bootstrap", "decode_transferred", "decode_waiting", "decode_forward"},
}
CALLER = "00f067aa0ba902b7"
ENDLESS = {"max_tokens": 30_000, "ignore_eos": True}


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    return tmp_path_factory.mktemp("records")


@pytest.fixture(scope="module")
def mesh(tiny, collector, records):
    tracing = ("--otlp-endpoint", collector.endpoint, "--trace-ratio", 0)
    recording = ("--record-dir", records, "--record", "always")
    with Served(
        tiny, *ON_CPU, "--served-model-name", "tiny", "--kv-tokens", 32_000, *tracing, *recording
    ) as mesh:
        yield mesh


def openai_client(mesh):
    return openai.OpenAI(base_url=f"{mesh.url}/v1", api_key="unused", max_retries=0)


def traced():
    trace_id = secrets.token_hex(16)
    return trace_id, f"00-{trace_id}-{CALLER}-01"


def test_the_openai_client_gets_the_answer_of_transformers(mesh, tiny):
    prompt = mesh.client.tokenize("a b c d e f g")
    chunks = openai_client(mesh).completions.create(
        model="tiny", prompt="a b c d e f g", max_tokens=12, temperature=0, stream=True
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == mesh.client.detokenize(
        greedy(tiny, prompt, 12)
    )


def test_concurrent_requests_each_get_one_whole_trace_below_their_caller(mesh, collector):
    (by_grpc, grpc_parent), (by_http, http_parent) = traced(), traced()
    with grpc.insecure_channel(mesh.address) as channel:
        message = request("over grpc", max_tokens=200, ignore_eos=True)
        call = InferenceStub(channel).Generate.future(message, metadata=[("traceparent", grpc_parent)])
        openai_client(mesh).completions.create(
            model="tiny",
            prompt="over http",
            max_tokens=5,
            temperature=0,
            extra_headers={"traceparent": http_parent},
        )
        call.result()
    mesh.client.generate("no caller, and the ratio is 0", max_tokens=3)
    for trace_id in (by_grpc, by_http):
        wait_until(lambda trace_id=trace_id: len(collector.trace(trace_id)) > sum(map(len, STAGES.values())))
        spans = collector.trace(trace_id)
        (root,) = [span for _, span in spans if span.parent_span_id.hex() == CALLER]
        assert attributes(root)["gen_ai.request.model"] == "tiny"
        stages = {(service, span.name): span for service, span in spans if span is not root}
        assert set(stages) == {(service, name) for service, names in STAGES.items() for name in names}
        assert {span.parent_span_id for span in stages.values()} == {root.span_id}
        assert not any(span.status.code == span.status.STATUS_CODE_ERROR for _, span in spans)
        path = mesh.workers()["decode-0"].transport
        for key in (
            ("kvbaton-decode", "decode_transferred"),
            ("kvbaton-prefill", "prefill_transfer_kv_cache"),
        ):
            assert attributes(stages[key])["kvbaton.transport"] == path
        states = [event.name for event in stages["kvbaton-kvstore", "room"].events]
        assert states == ["BOOTSTRAPPING", "WAITING_FOR_INPUT", "TRANSFERRING", "SUCCESS"]
    assert sum(span.name == "tokenize" for _, span in collector.spans) == 2


@pytest.mark.parametrize("how", ["disconnect", "cancel", "deadline", "abort"])
def test_a_request_that_is_given_up_ends_on_every_service(mesh, collector, how):
    decode = mesh.workers()["decode-0"].metrics_address
    before = metrics(decode)["kvbaton_sampled_tokens_total"]
    if how == "disconnect":
        trace_id, parent = traced()
        options = {
            "max_tokens": 30_000,
            "extra_body": {"ignore_eos": True},
            "extra_headers": {"traceparent": parent},
        }
        with openai_client(mesh).completions.create(model="tiny", prompt="a", stream=True, **options):
            wait_until(lambda: mesh.workers()["decode-0"].running)
        wait_until(lambda: len(collector.trace(trace_id)) > sum(map(len, STAGES.values())))
        (span,) = [span for _, span in collector.trace(trace_id) if span.name == "decode_forward"]
        assert attributes(span)["kvbaton.aborted"]
    elif how == "deadline":
        with pytest.raises(RequestError, match="Deadline"):
            mesh.client.generate("a", timeout=0.5, **ENDLESS)
    else:
        chunks = mesh.client.stream("a", request_id="mine", **ENDLESS)
        next(chunks), next(chunks)
        if how == "abort":
            assert mesh.client.abort("mine")
            assert list(chunks)[-1].finish_reason == "abort"
        chunks.close()
    wait_until(lambda: mesh.pages_held() == 0, 20)
    assert metrics(decode)["kvbaton_sampled_tokens_total"] - before < 20_000


def test_status_lists_the_workers(mesh):
    mesh.client.generate("some pages must have moved", max_tokens=3, ignore_eos=True)
    prefill, decode = reversed(
        json.loads(kvbaton("status", "--address", mesh.address, "--json").stdout)["workers"]
    )
    fixed = {"id": "decode-0", "role": "decode", "pid": mesh.pids()["decode-0"], "state": "ready"}
    assert decode.items() >= (fixed | {"running": 0, "pages_held": 0, "retractions": 0}).items()
    assert decode["pages_received"] > prefill["pages_received"] == 0
    assert prefill["transport"] == decode["transport"]
    assert f"decode-0: pages from prefill-0 move by {decode['transport']}" in mesh.log
    assert re.search(r"decode-0 +ready +\d+", kvbaton("status", "--address", mesh.address).stdout)


def test_every_service_has_health_reflection_and_metrics(mesh):
    mesh.client.generate("something to count", max_tokens=3, ignore_eos=True)
    found = re.findall(r"(kvstore|scheduler)\S*: ready at (\S+), metrics on port (\d+)", mesh.log)
    services = {name: (address, f"127.0.0.1:{port}") for name, address, port in found}
    services |= {name: (worker.address, worker.metrics_address) for name, worker in mesh.workers().items()}
    services["tokenizer"] = (mesh.address, mesh.url)
    expected = {
        "kvstore": ("KvStore", "kvbaton_rooms_ended_total"),
        "scheduler": ("Scheduler", "kvbaton_queue_seconds_count"),
        "prefill-0": ("Worker", "kvbaton_computed_tokens_total"),
        "decode-0": ("Worker", "kvbaton_transfer_bytes_total"),
        "tokenizer": ("Inference", "kvbaton_first_token_seconds_count"),
    }
    for name, (service, counter) in expected.items():
        with grpc.insecure_channel(services[name][0]) as channel:
            answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
            assert answer.status == answer.SERVING
            assert f"kvbaton.v1.{service}" in ProtoReflectionDescriptorDatabase(channel).get_services()
        assert metrics(services[name][1])[counter] > 0
    for name in ("decode-0", "tokenizer"):
        assert {"vllm:num_requests_waiting", "vllm:num_requests_running", "vllm:kv_cache_usage_perc"} <= set(
            metrics(services[name][1])
        )


def test_nothing_listens_beyond_loopback_and_only_workers_load_torch(mesh):
    for name, pid in mesh.pids().items():
        process = psutil.Process(pid)
        listening = {each.laddr.ip for each in process.net_connections() if each.status == psutil.CONN_LISTEN}
        assert {ip.removeprefix("::ffff:") for ip in listening} == {"127.0.0.1"}
        assert any("libtorch" in each.path for each in process.memory_maps()) == name.startswith(
            ("prefill", "decode")
        )


def test_an_idle_worker_sleeps(mesh):
    wait_until(lambda: mesh.pages_held() == 0)
    workers = [psutil.Process(worker.pid) for worker in mesh.workers().values()]
    before = [sum(worker.cpu_times()[:2]) for worker in workers]
    time.sleep(2)
    # Far above what sleeping costs, and far below one spinning thread.
    assert all(sum(worker.cpu_times()[:2]) - used < 0.4 for worker, used in zip(workers, before, strict=True))


def test_a_request_that_can_never_fit_is_refused_by_name(mesh):
    with pytest.raises(RequestError, match="the limit is 32000") as error:
        mesh.client.generate("a", max_tokens=32_000)
    assert (error.value.code, error.value.field) == (grpc.StatusCode.INVALID_ARGUMENT, "max_tokens")


def test_the_log_has_request_ids_and_no_prompts(mesh):
    mesh.client.generate("a very private matter", request_id="order-17", max_tokens=2)
    wait_until(lambda: "order-17" in mesh.log)
    assert "private matter" not in mesh.log


def test_a_replayed_dump_gives_the_same_answers(mesh, records, tmp_path):
    answer = mesh.client.generate(
        "say it again", request_id="again", max_tokens=30, temperature=0.9, top_k=50
    )
    (journal,) = records.glob("requests-*.jsonl")
    wait_until(lambda: '"again"' in journal.read_text())
    lines = journal.read_text().splitlines()
    (tmp_path / "dump").write_text("\ufeff" + "\r\n\r\n".join([lines[0], lines[-1], lines[-1][:40]]))
    result = kvbaton("replay", tmp_path / "dump", "--address", mesh.address)
    assert json.loads(result.stdout)["token_ids"] == list(answer.token_ids)


def test_a_dead_collector_stops_no_request_and_no_shutdown(mesh, collector):
    collector.server.stop(0)
    for _ in range(20):
        completion = openai_client(mesh).completions.create(
            model="tiny",
            prompt="a b",
            max_tokens=3,
            temperature=0,
            extra_headers={"traceparent": traced()[1]},
        )
        assert completion.usage.completion_tokens == 3
    mesh.process.terminate()
    assert mesh.process.wait(30) == 0
