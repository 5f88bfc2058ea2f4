"""The gauges that the Kubernetes inference gateway reads by name. API servers and workers both export them."""

from prometheus_client import Gauge

WAITING = Gauge("vllm:num_requests_waiting", "Requests that are not running yet")
RUNNING = Gauge("vllm:num_requests_running", "Requests that are running")
KV_USAGE = Gauge("vllm:kv_cache_usage_perc", "Share of the KV pages that requests hold, from 0 to 1")
