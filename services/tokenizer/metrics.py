"""The API server's Prometheus metrics."""

from collections.abc import Callable

from prometheus_client import Counter, Gauge, Histogram, Summary

from kvbaton.observability import gateway_metrics
from kvbaton.observability.telemetry import SECONDS
from kvbaton.v1.scheduler_pb2 import Fleet

FIRST_TOKEN = Histogram(
    "kvbaton_first_token_seconds", "From a request's arrival to its first token.", buckets=SECONDS
)
INTER_TOKEN = Histogram(
    "kvbaton_inter_token_seconds",
    "From one delta of a stream to the next, divided by its tokens.",
    buckets=SECONDS,
)
PROMPT_TOKENS = Counter("kvbaton_prompt_tokens", "Prompt tokens of requests that got a first token.")
CACHED_TOKENS = Counter("kvbaton_cached_prompt_tokens", "Those of them that came from the prefix cache.")
COMPLETION_TOKENS = Counter("kvbaton_completion_tokens", "Tokens of answers.")
REQUESTS = Counter(
    "kvbaton_requests",
    "Ended requests, by finish reason, `cancelled`, `rate_limited`, or the error's gRPC code in lower case.",
    ["outcome"],
)
for _reason in ("stop", "length", "tool_calls", "abort"):  # so that `rate` sees the first of each
    REQUESTS.labels(_reason)
REQUEST_SECONDS = Histogram(
    "kvbaton_request_seconds", "From a request's arrival to its finish reason.", buckets=SECONDS
)
REFUSALS = Counter(
    "kvbaton_refusals",
    "HTTP and gRPC calls that ended in an error, by route and reason.",
    ["route", "reason"],
)
IGNORED_FIELDS = Counter(
    "kvbaton_ignored_fields", "Names in the X-Ignored-Fields header of responses, by route.", ["route"]
)
RESUMES = Counter("kvbaton_resumes", "Calls that went on with one that was cut off.")
OPEN_STREAMS = Gauge("kvbaton_open_streams", "Requests that have arrived and not ended, streaming or not.")
HELD = Gauge("kvbaton_held_requests", "Calls that wait for a cold start.")
TARGET_SECONDS = Gauge("kvbaton_target_seconds", "The latency targets.", ["target"])
TARGET_REQUESTS = Counter(
    "kvbaton_target_requests", "Ended requests, by whether they met a target.", ["target", "outcome"]
)
ATTAINMENT = Gauge("kvbaton_target_attainment", "The share of recent requests that met a target.", ["target"])
# With `--api-keys`.
TENANT_REQUESTS = Counter("kvbaton_tenant_requests", "As kvbaton_requests, by tenant.", ["tenant", "outcome"])
TENANT_TOKENS = Counter(
    "kvbaton_tenant_tokens",
    "Tokens of prompts, the cached ones among them, resumed prompts, and answers.",
    ["tenant", "kind"],
)
TENANT_FIRST_TOKEN = Histogram(
    "kvbaton_tenant_first_token_seconds",
    "As kvbaton_first_token_seconds, by tenant.",
    ["tenant"],
    buckets=SECONDS,
)
TENANT_OPEN = Gauge("kvbaton_tenant_open_streams", "As kvbaton_open_streams, by tenant.", ["tenant"])
TENANT_LIMITED = Counter(
    "kvbaton_tenant_limited", "Calls that a tenant's limit refused.", ["tenant", "limit"]
)
KEYS_REJECTED = Gauge(
    "kvbaton_api_keys_rejected", "1 while --api-keys is bad, and an earlier one is in force."
)
# The scaler sizes the fleet from these.
OFFERED = Counter("kvbaton_offered_requests", "Valid requests that were sent to a scheduler.")
OFFERED_TOKENS = Counter("kvbaton_offered_prompt_tokens", "Their prompt tokens.")
OFFERED_PAIRS = Counter("kvbaton_offered_prompt_pairs", "The pairs of positions in those prompts' attention.")
SHED = Counter("kvbaton_shed_requests", "Those requests that were refused for overload.")
ANSWER_TOKENS = Summary("kvbaton_answer_tokens", "Output tokens of each ended request that had any.")


def watch_fleet(fleet: Callable[[], Fleet]) -> None:
    gateway_metrics.WAITING.set_function(lambda: fleet().waiting)
    gateway_metrics.RUNNING.set_function(lambda: fleet().running)
    gateway_metrics.KV_USAGE.set_function(lambda: fleet().kv_usage)
