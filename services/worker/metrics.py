"""The worker's Prometheus metrics."""

from prometheus_client import Counter, Gauge, Histogram

from kvbaton.observability.telemetry import SECONDS

STEP_SECONDS = Histogram("kvbaton_step_seconds", "Time of one engine step", buckets=SECONDS)
QUEUE_SECONDS = Histogram(
    "kvbaton_worker_queue_seconds", "Time that a sequence queued for pages", buckets=SECONDS
)
COMPUTED_TOKENS = Counter("kvbaton_computed_tokens", "Tokens that went through the model")
SIDE_BY_SIDE_TOKENS = Counter(
    "kvbaton_side_by_side_tokens",
    "Prompt tokens that were computed beside decode steps, by the SMs that they left to those",
    ["decode_sms"],
)
SAMPLED_TOKENS = Counter("kvbaton_sampled_tokens", "Tokens sampled")
CACHED_TOKENS = Counter("kvbaton_prefix_hit_tokens", "Tokens that the prefix cache spared from computing")
PREEMPTIONS = Counter(
    "kvbaton_retractions", "Preemptions: sequences that gave up their pages for lack of memory"
)
LATE_MASKS = Counter("kvbaton_late_masks", "Grammar masks that a step did not wait for")
RUNNING = Gauge("kvbaton_running_sequences", "Sequences that are computed in steps", ["phase"])
ROLE = Gauge("kvbaton_worker_role", "1 for the role that the worker has now", ["role"])
TASKS = Counter("kvbaton_tasks", "Tasks that ended", ["outcome"])

DECODE_STEPS = Counter(
    "kvbaton_speculation_turns",
    "With --speculate: decode steps of a sequence, by whether they could carry draft tokens",
    ["guessing"],
)
DRAFT_TOKENS = Counter("kvbaton_guessed_tokens", "Draft tokens that were verified")
ACCEPTED_TOKENS = Counter(
    "kvbaton_accepted_tokens", "Draft tokens that were accepted, each of which saved a step"
)

TRANSFER_SECONDS = Histogram(
    "kvbaton_transfer_seconds", "Time to read one chunk of pages", ["transport"], buckets=SECONDS
)
TRANSFER_BYTES = Counter("kvbaton_transfer_bytes", "Bytes of pages read from peers", ["transport"])
CHECKSUM_MISMATCHES = Counter("kvbaton_checksum_mismatches", "Pages that arrived damaged")
LINKS = Gauge("kvbaton_peer_links", "Open links to peers' pools, by the path really in use", ["transport"])

CACHE_HITS = Counter(
    "kvbaton_cache_hit_tokens", "Tokens that were not computed, by where they were found", ["tier"]
)
CACHE_BYTES = Counter(
    "kvbaton_cache_bytes", "Bytes of pages read from and written to a tier", ["tier", "direction"]
)
CACHE_SECONDS = Histogram(
    "kvbaton_cache_seconds",
    "Time of one read from or write to a tier",
    ["tier", "direction"],
    buckets=SECONDS,
)
CACHE_PAGES = Gauge("kvbaton_cache_pages", "Pages of a tier: used, and its capacity", ["tier", "state"])
CACHE_FAILURES = Counter("kvbaton_cache_failures", "Reads and writes that failed or took too long", ["tier"])

SEQUENCES = Gauge("kvbaton_sequences", "Sequences in each queue", ["queue"])
PAGES = Gauge(
    "kvbaton_pages", "Pages of the pool: free, cached or held; quarantined is part of held", ["state"]
)
HOST_PAGES = Gauge("kvbaton_host_pages", "Pages of preempted sequences in host memory")
LEAKED = Gauge("kvbaton_leaked", "Pages and slots that an idle worker could not account for")


def forget_warm_up() -> None:
    """Reset the counters, so that a value above 0 means that requests have come."""
    for counter in (COMPUTED_TOKENS, SAMPLED_TOKENS, DRAFT_TOKENS, ACCEPTED_TOKENS):
        counter.reset()
    for labelled in (TASKS, DECODE_STEPS, TRANSFER_SECONDS, TRANSFER_BYTES):
        labelled.clear()
