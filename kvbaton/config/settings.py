"""Every setting, declared once. Each gives a flag, a KVBATON_* variable and a row in docs/settings.md."""

from dataclasses import MISSING, dataclass
from typing import Literal

from ..errors import StartupError
from .flags import option

_REPLICAS = "each `host:port`, with commas between, or `k8s://service:port` in a pod"


@dataclass(frozen=True, kw_only=True)
class CommonSettings:
    """Every service"""

    host: str = option("127.0.0.1", "Address to listen on. Under `serve`, only the API server uses it.")
    metrics_port: int = option(
        0,
        "Port for Prometheus metrics; 0 picks a free one, or in the API server leaves them to its HTTP port. "
        "Under `serve`, the first of consecutive ports.",
        least=0,
        most=65535,
    )
    log_level: Literal["debug", "info", "warning", "error"] = option(
        "info", "Least severe log line to print."
    )
    otlp_endpoint: str | None = option(None, "Collector for traces, by OTLP over gRPC: `http://host:4317`.")
    trace_ratio: float = option(
        1.0, "Share of requests to trace. A caller's `traceparent` decides for itself.", least=0, most=1
    )
    mesh_token: str | None = option(
        None, "Secret that services show each other. Required beyond loopback; `serve` makes one up."
    )
    mesh_token_file: str | None = option(
        None,
        "File of mesh tokens, one on each line, in place of `--mesh-token`. The first is shown and all are accepted. "
        "It is read again when it changes.",
    )
    mesh_cert: str | None = option(None, "PEM certificate for mutual TLS between services.")
    mesh_key: str | None = option(None, "PEM private key of `--mesh-cert`.")
    mesh_ca: str | None = option(None, "PEM certificate of the authority that signs every `--mesh-cert`.")
    peer_timeout: float = option(
        5.0, "Seconds of silence after which another service counts as dead.", least=2
    )
    drain_timeout: float = option(
        120.0, "Seconds that requests get to finish or move after SIGTERM.", least=0
    )


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """The model (API server and worker)"""

    model: str = option(MISSING, "A Hugging Face hub name, or a folder.", positional=True)
    revision: str | None = option(None, "Branch, tag or commit of a hub model.")
    config_override: str | None = option(None, "JSON object whose fields replace those of `config.json`.")
    context_length: int | None = option(
        None,
        "Most tokens of prompt plus output; at most the model's own limit, which is the default.",
        least=2,
    )
    trust_remote_code: bool = option(False, "Run the config and tokenizer code that comes with the model.")
    pooling: Literal["last", "mean"] | None = option(
        None, "Also serve embeddings of a generating model, from its last token or the mean of all."
    )
    language_model_only: bool = option(
        False, "Serve only the text of a model that takes images, and leave its vision tower unloaded."
    )
    mm_processor_kwargs: str | None = option(
        None,
        "JSON object with `min_pixels` or `max_pixels`, between which a Qwen model's images are resized.",
    )
    load_roots: str | None = option(
        None,
        "Where admin calls may load adapters and weights from: folders, `hf://owner` or `hf://owner/name`, "
        "with commas between.",
    )


@dataclass(frozen=True, kw_only=True)
class TargetSettings:
    """Latency targets (API server, scheduler, worker and scaler)"""

    ttft_ms: float | None = option(
        None,
        "Target for the time to first token. Under overload, requests that would miss it are refused.",
        least=1,
    )
    tpot_ms: float | None = option(None, "Target for a request's mean time per output token.", least=1)


@dataclass(frozen=True, kw_only=True)
class ApiServerSettings:
    """API server (the `tokenizer` service)"""

    http_port: int = option(8000, "Port of the OpenAI-compatible API.", least=1, most=65535)
    grpc_port: int = option(50051, "Port of the gRPC API.", least=1, most=65535)
    served_model_name: str | None = option(
        None,
        "The names that clients may ask for, with commas between; MODEL by default. Metrics use the first.",
    )
    chat_template: str | None = option(None, "Jinja template, as a file or as text, in place of the model's.")
    tool_call_parser: str = option(
        "auto",
        "The format of the model's tool calls, such as `hermes`; `auto` reads it from the chat template.",
    )
    reasoning_parser: str = option(
        "auto",
        "The format of the model's reasoning, such as `qwen3`; `auto` reads it from the chat template.",
    )
    cors_origins: str | None = option(
        None, "Origins whose web pages may call the HTTP API, with commas between, or `*`. By default, none."
    )
    event_ids: bool = option(
        True,
        "Give server-sent events the `id:` lines by which streams resume. "
        "A client that reads every line as data fails on them.",
    )
    api_key: str | None = option(None, "Bearer token that inference calls must carry.")
    api_keys: str | None = option(
        None,
        "YAML file of [tenants](tenants.md), with their keys and limits. It is read again when it changes.",
    )
    admin_key: str | None = option(
        None, "Bearer token that admin calls must carry. Without one, they are taken from loopback only."
    )
    tls_cert: str | None = option(None, "PEM certificate chain: serve both APIs over TLS.")
    tls_key: str | None = option(None, "PEM private key of `--tls-cert`.")
    connection_age: float | None = option(
        None,
        "Seconds after which a client is told to connect anew, so that it finds other replicas. Open streams go on.",
        least=1,
    )
    request_memory_mib: int = option(
        512,
        "Memory for open requests and their answers, in MiB. "
        "Images and prompt logprobs have a further pool of half that size.",
        least=16,
    )
    log_prompts: bool = option(False, "Write the text of prompts to the log.")
    max_attempts: int = option(
        3, "Failed attempts in a row after which a request ends with an error.", least=1
    )
    record_dir: str | None = option(None, "Folder for dumps of requests, which `kvbaton replay` sends again.")
    record: Literal["crash", "always"] = option(
        "crash", "With `--record-dir`: dump recent requests when a worker is lost, or write every request."
    )
    skip_tokenizer: bool = option(False, "Take and give token ids only; the model needs no tokenizer.")
    hidden_states: bool = option(False, "Let requests ask for hidden states.")
    grammar_timeout: float = option(5.0, "Seconds that a grammar may take to compile.", least=0.001)
    session_ttl: float = option(
        3600.0, "Seconds after which an unused session expires, and the most that one may ask for.", least=1
    )
    response_ttl: float = option(
        86400.0, "Seconds for which the Responses API keeps a response. With 0, it stores none.", least=0
    )
    response_store_mib: int = option(
        256,
        "Room for each tenant's stored responses in the metadata store, in MiB. Beyond it, the oldest are evicted.",
        least=1,
    )
    max_images: int = option(64, "Most images or audio clips in a request.", least=0)
    max_image_pixels: int = option(64_000_000, "Most pixels in an image.", least=1)
    max_audio_seconds: int = option(1800, "Longest audio clip.", least=1)
    image_threads: int = option(2, "Images that are decoded and resized at once.", least=1)
    image_cache_mib: int = option(
        256, "Memory for recent images' pixels, in MiB. Each worker keeps as much for this server.", least=0
    )
    image_timeout: float = option(
        20.0, "Seconds that a request's images may take to fetch, and as many to decode.", least=0.001
    )
    image_hosts: str | None = option(
        None, "Hosts that image URLs may name: `host` or `host:port`, with commas between. By default, none."
    )
    outage_timeout: float = option(
        30.0, "Seconds that an accepted request waits when no worker or scheduler is left.", least=0
    )
    cold_start_timeout: float = option(
        0.0,
        "For workers that scale to zero: stay ready without them, and hold a request for so many seconds until "
        "one is ready. 0 is off.",
        least=0,
    )
    max_held: int = option(
        1024, "Requests of a tenant that may be held for a cold start; more are refused.", least=1
    )

    def served_names(self, model: str) -> tuple[str, ...]:
        names = (name.strip() for name in (self.served_model_name or "").split(","))
        return tuple(dict.fromkeys(filter(None, names))) or (model,)


@dataclass(frozen=True, kw_only=True)
class QueueSettings:
    """Scheduler"""

    max_queue: int = option(4096, "Requests that may wait for capacity; more are refused.", least=0)
    local_prefill_tokens: int = option(
        0, "A decode worker computes an uncached suffix of up to this many tokens itself.", least=0
    )
    handoff: Literal["auto", "always"] = option(
        "auto",
        "`auto` splits a request between a prefill and a decode worker only where that is expected to pay.",
    )
    adaptive_roles: bool = option(
        True, "With a latency target, move workers between the roles as the mix of traffic changes."
    )


@dataclass(frozen=True, kw_only=True)
class RoomSettings:
    """KV store"""

    room_timeout: float = option(15.0, "Seconds that a bootstrap room may go without progress.", least=1)
    records: str | None = option(
        None,
        "Where sessions, responses, adapters and the weight version are kept: an SQLite file, or a `valkey://` or "
        "`redis://` URL. By default a file in `$XDG_STATE_HOME/kvbaton`; `serve` then keeps only sessions and "
        "responses there, and starts with no adapter, weight update or pause.",
    )


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    """Worker"""

    device: str = option(
        "auto",
        "`cpu`, `cuda` or `cuda:N`; `auto` takes a GPU if there is one. Further ranks take the GPUs after it.",
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = option(
        "auto",
        "Type that the model computes in. `auto` is float32 on a CPU and the checkpoint's 16-bit type on a GPU.",
    )
    weight_dtype: Literal["auto", "fp8", "int4"] = option(
        "auto", "Quantise the layers' matrices while they load. `auto` keeps the checkpoint's format."
    )
    kv_dtype: Literal["auto", "fp8"] = option("auto", "Type of keys and values; `auto` is `--dtype`.")
    random_weights: bool = option(False, "Use seeded random weights, for benchmarks.")
    kv_tokens: int | None = option(
        None,
        "KV cache size in tokens, for each worker or DP rank; by default, sized from free memory.",
        least=2,
    )
    memory_fraction: float = option(
        0.95, "Share of a GPU's free memory that its workers may take.", least=0.05, most=1
    )
    page_size: int = option(16, "Tokens in a page; a power of two.", least=1, most=256)
    chunk_tokens: int | None = option(
        None,
        "Most tokens in one step, and so in a prefill chunk; by default 8192 on a GPU and 512 on a CPU, "
        "divided among pipeline stages. "
        "On a CPU, prompts then get 128 of a step that also decodes. An encoder takes whole texts.",
        least=1,
    )
    pacing: bool = option(
        True,
        "On a GPU, size each step's prefill from its measured cost, up to --chunk-tokens: small beside running "
        "streams, and larger as prompts queue. Without it, every step takes as many prompt tokens as fit.",
    )
    side_by_side: bool = option(
        False,
        "On an H100 or H200, compute prompts beside the decode steps, on separate multiprocessors, "
        "while many streams decode.",
    )
    max_running: int = option(
        256, "Most requests that a worker or DP rank admits at once.", least=1, most=4096
    )
    reserve_tokens: int = option(
        512, "Output tokens whose KV space is reserved when a request is admitted.", least=0
    )
    host_cache_gib: float | None = option(
        None,
        "Host memory for KV that leaves the pool, in GiB for each worker. By default, the workers share half of "
        "what is free beyond the size of their weights, within the container's limit; on a CPU, at most 4 GiB.",
        least=0,
    )
    swap_gib: float | None = option(
        None, "The most of the host cache that preempted requests may take, in GiB; by default, all.", least=0
    )
    disk_cache: str | None = option(None, "Folder on a local disk in which KV is kept, across restarts too.")
    disk_cache_gib: float = option(
        100.0, "The most that each worker keeps in `--disk-cache`, in GiB.", least=0.001
    )
    shared_cache: str | None = option(
        None, "A store in which all workers keep KV: `mooncake://host:port`, the master of a Mooncake Store."
    )
    prefix_cache: bool = option(True, "Reuse the KV of shared prompt prefixes (a radix cache).")
    overlap: bool = option(True, "Schedule the next step while this one runs (async scheduling).")
    cuda_graphs: bool = option(True, "On a GPU, replay steps of up to 1,024 tokens from CUDA graphs.")
    deterministic: bool | None = option(
        None,
        "Give a token the same logits in any batch, from any cache and on any worker (batch invariance), or refuse "
        "to start. By default it is on where it costs little.",
    )
    threads: int | None = option(None, "CPU threads for the model; by default, the cores available.", least=1)
    attention: Literal["auto", "triton", "torch", "transformers"] = option(
        "auto",
        "The attention back end. `auto` is ours for the device, or else the model's `transformers` class.",
    )
    cache: Literal["auto", "full", "window", "recurrent", "latent", "sparse"] = option(
        "auto",
        "The kind of KV cache; `auto` is the model's own. `full` also keeps all tokens of sliding-window layers.",
    )
    transport: Literal["auto", "ucx", "grpc"] = option(
        "auto", "What carries KV pages between workers. `auto` takes UCX where it works."
    )
    rdma_device: str | None = option(
        None, "RDMA device, such as `mlx5_0`; by default the one nearest the GPU."
    )
    checksums: bool = option(True, "Check each page at both ends of a handoff.")
    max_adapters: int = option(
        0, "LoRA adapters that can be loaded at once; memory is set aside for them.", least=0, most=256
    )
    max_adapter_rank: int = option(32, "Highest rank of an adapter.", least=1, most=256)
    max_expert_adapter_rank: int | None = option(
        None,
        "Highest rank of an adapter on routed experts; 0 refuses such adapters. By default `--max-adapter-rank`, "
        "lowered until the experts' LoRA slots fit in 1/16 of the weights' size or in 256 MiB.",
        least=0,
        most=256,
    )
    step_timeout: float = option(60.0, "Seconds after which a stuck step ends the worker.", least=0.1)
    speculate: str | None = option(
        None,
        "Speculative decoding: `mtp` for the model's own multi-token prediction head, `ngram`, "
        "or the hub name or folder of an EAGLE-3 draft model.",
    )
    speculate_tokens: int = option(3, "Most draft tokens for a request in one step.", least=1, most=15)
    speculate_backoff: bool = option(True, "Stop speculating while plain steps are measured to be faster.")
    layerwise_tokens: int = option(
        0,
        "While requests decode, prefill a few layers at a time, each slice as much work as a step "
        "of this many tokens. 0 is off.",
        least=0,
    )

    def __post_init__(self) -> None:
        if self.disk_cache_gib != EngineSettings.disk_cache_gib and not self.disk_cache:
            raise StartupError("--disk-cache-gib needs --disk-cache")


def _size(help: str) -> int:
    return option(1, help, least=1, most=64)


_TP = "Tensor parallelism: ranks that divide each layer's heads and width"
_PP = "Pipeline parallelism: stages that divide the layers"
_DP = "Data-parallel attention: DP ranks with requests of their own, which divide the experts"


@dataclass(frozen=True, kw_only=True)
class SplitSettings:
    """`kvbaton serve` and `pair`"""

    prefill_tp: int = _size(f"{_TP}, in a prefill worker.")
    prefill_pp: int = _size(f"{_PP}, in a prefill worker.")
    prefill_dp: int = _size(f"{_DP}, in a prefill worker.")
    decode_tp: int = _size("As `--prefill-tp`, in a decode worker.")
    decode_dp: int = _size("As `--prefill-dp`, in a decode worker.")


@dataclass(frozen=True, kw_only=True)
class InnerSettings(CommonSettings):
    """`kvbaton scheduler`, `kvstore`, `worker`, `pair` and `scaler`"""

    port: int = option(0, "Port of the service's gRPC server; 0 picks a free one.", least=0, most=65535)


@dataclass(frozen=True, kw_only=True)
class StoreClientSettings(InnerSettings):
    """`kvbaton scheduler`, `worker` and `pair`"""

    kvstore: str = option(MISSING, f"The KV store's replicas: {_REPLICAS}.")


@dataclass(frozen=True, kw_only=True)
class TokenizerSettings(CommonSettings, ModelSettings, TargetSettings, ApiServerSettings):
    """`kvbaton tokenizer`"""

    scheduler: str = option(MISSING, f"The scheduler's replicas: {_REPLICAS}.")
    min_workers: int = option(1, "Workers that must have been ready at once before it first serves.", least=1)


@dataclass(frozen=True, kw_only=True)
class SchedulerSettings(StoreClientSettings, TargetSettings, QueueSettings):
    """`kvbaton scheduler`"""


@dataclass(frozen=True, kw_only=True)
class KvStoreSettings(InnerSettings, RoomSettings):
    """`kvbaton kvstore`"""

    catalog_records: str | None = option(
        None, "Another place than `--records` for adapters, the weight version and a pause."
    )


@dataclass(frozen=True, kw_only=True)
class ModelHostSettings(StoreClientSettings, ModelSettings, TargetSettings, EngineSettings):
    """`kvbaton worker` and `pair`"""

    id: str | None = option(
        None, "Its name in `status`; by default role, host name and port. `pair` adds a slash and the role."
    )
    advertise_host: str | None = option(
        None, "Address at which other services reach it; needed when `--host` is a wildcard."
    )


@dataclass(frozen=True, kw_only=True)
class PairSettings(ModelHostSettings, SplitSettings):
    """`kvbaton pair`"""


@dataclass(frozen=True, kw_only=True)
class WorkerSettings(ModelHostSettings):
    """`kvbaton worker`"""

    tp: int = _size(f"{_TP}.")
    pp: int = _size(f"{_PP}. For the prefill role only.")
    dp: int = _size(f"{_DP}.")
    nnodes: int = option(1, "Nodes among which its ranks are divided evenly.", least=1, most=64)
    node_rank: int = option(
        0, "This node's number. Node 0 is the leader, which alone joins the mesh.", least=0, most=63
    )
    master_addr: str | None = option(None, "With `--nnodes`: the leader's host name or address.")
    master_port: int = option(
        29501, "With `--nnodes`: the leader's port for its other nodes.", least=1, most=65535
    )
    role: Literal["prefill", "decode", "unified"] = option("unified", "What the scheduler uses it for.")
    pool_share: float = option(
        1.0, "Its share of the memory that is left for KV caches on its device.", least=0.001, most=1
    )
    device_workers: int = option(1, "Workers on its device, itself included.", least=1)
    beside_prefill: bool = option(
        False, "A prefill worker shares its GPU: step less often while several prompts wait for that one."
    )
    spare_threads: int = option(
        0,
        "A prefill worker shares its cores: do without so many threads while that one has work.",
        least=0,
    )
    device_memory_mib: int | None = option(
        None,
        "GPU memory that was free before any of those workers started; by default, what is free now.",
        least=1,
    )


@dataclass(frozen=True, kw_only=True)
class ScalerSettings(InnerSettings, TargetSettings):
    """`kvbaton scaler`, which runs in Kubernetes only"""

    scheduler: str = option(MISSING, f"The scheduler's replicas: {_REPLICAS}.")
    tokenizer_metrics: str = option(MISSING, f"The tokenizers' metrics ports: {_REPLICAS}.")
    release: str = option(MISSING, "Value of the `release` label by which autoscalers select its metrics.")
    metrics_api_port: int = option(8443, "Port of the external metrics API.", least=1, most=65535)
    metrics_api_certs: str | None = option(
        None, "Folder with `tls.crt` and `tls.key`. With it, the external metrics API is served."
    )
    busy_percent: int = option(
        80, "With a latency target, the share of a worker's capacity to plan for.", least=1, most=100
    )
    prefill_share: float | None = option(
        None,
        "If workers can change roles, the share of them to deploy as prefill workers, whatever the traffic.",
        least=0,
        most=1,
    )
    deployments: str | None = option(
        None,
        "The workers' Deployments, or `statefulset/NAME`, that it takes from zero pods to one, with commas between.",
    )
    idle_seconds: float | None = option(
        None, "Seconds without a request after which it takes `--deployments` to zero pods.", least=1
    )
    startup_seconds: float = option(
        1200.0, "How much longer than `--idle-seconds` it waits for a first worker to be ready.", least=0
    )


@dataclass(frozen=True, kw_only=True)
class ServeSettings(
    CommonSettings,
    ModelSettings,
    TargetSettings,
    ApiServerSettings,
    QueueSettings,
    RoomSettings,
    EngineSettings,
    SplitSettings,
):
    """`kvbaton serve`"""

    prefill: int | None = option(
        None, "Prefill workers; 1 by default, or 0 on one GPU or beside `--unified` alone.", least=0
    )
    decode: int | None = option(None, "Decode workers; the default is as for `--prefill`.", least=0)
    unified: int = option(
        0,
        "Colocated workers, which do both prefill and decode. One GPU, or an embedding model, gets one by default.",
        least=0,
    )
    unified_tp: int = _size("As `--prefill-tp`, in a unified worker.")
    unified_dp: int = _size("As `--prefill-dp`, in a unified worker.")
    schedulers: int = option(1, "Scheduler replicas.", least=1)
    kvstores: int = option(1, "KV store replicas.", least=1)
