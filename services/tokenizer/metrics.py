"""The front door's Prometheus metrics."""

from prometheus_client import Counter, Gauge, Histogram

from kvbaton.telemetry import SECONDS

from .job import Backend

FIRST_TOKEN = Histogram(
    "kvbaton_first_token_seconds", "From a request's arrival to its first token.", buckets=SECONDS
)
INTER_TOKEN = Histogram(
    "kvbaton_inter_token_seconds",
    "From one piece of an answer to the next, divided by its tokens.",
    buckets=SECONDS,
)
PROMPT_TOKENS = Counter("kvbaton_prompt_tokens", "Prompt tokens of requests that got a first token.")
CACHED_TOKENS = Counter("kvbaton_cached_prompt_tokens", "Those of them that came from the prefix cache.")
COMPLETION_TOKENS = Counter("kvbaton_completion_tokens", "Tokens of answers.")
REQUESTS = Counter(
    "kvbaton_requests",
    "Ended requests, by finish reason, `cancelled`, or the error's gRPC code in lower case.",
    ["outcome"],
)
OPEN_STREAMS = Gauge("kvbaton_open_streams", "Requests that have arrived and not ended, streaming or not.")

# Under the names that the Kubernetes inference gateway reads by default.
_WAITING = Gauge("vllm:num_requests_waiting", "Requests queued in the scheduler or on workers.")
_RUNNING = Gauge("vllm:num_requests_running", "Requests running on workers.")
_KV_USAGE = Gauge("vllm:kv_cache_usage_perc", "Share of the generating workers' pages in use, from 0 to 1.")


def watch_fleet(backend: Backend) -> None:
    _WAITING.set_function(lambda: backend.fleet.waiting)
    _RUNNING.set_function(lambda: backend.fleet.running)
    _KV_USAGE.set_function(lambda: backend.fleet.kv_usage)
