# Each `settings` map takes flags of docs/settings.md without their leading dashes: `kv-tokens: 65536`.

image:
  # Where `make push` put kvbaton-services and kvbaton-worker.
  registry: ""
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

model:
  # The hub name. With `volume`, only the name that clients ask for.
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  # Give a commit: on a branch, pods that start later may get a model that the others cannot pair with.
  revision: ""
  # A Secret whose key `token` is the hub's token.
  tokenSecret: ""
  # A volume that holds the model, which all tokenizers and workers mount at once, such as
  # `persistentVolumeClaim: {claimName: models, readOnly: true}`.
  volume: {}
  # The model's folder in that volume.
  path: ""
  # For tokenizers and workers alike: context-length, config-override, trust-remote-code, pooling, load-roots.
  settings: {}

# A volume for downloaded weights and compiled kernels, which all tokenizers and workers mount at once.
# Without one, each new pod downloads and compiles again.
cache: {}

# More volumes for all tokenizers and workers, such as the folders of load-roots. Each is read-only unless it has
# `writable: true`: `- {path: /adapters, volume: {persistentVolumeClaim: {claimName: adapters}}}`.
mounts: []

# Where the KV store keeps sessions, adapters and the weight version. By default, in SQLite on a claim.
records:
  # Made with the release, and kept when it is uninstalled. Without a class, the cluster must have a default one.
  claim: {storageClass: "", size: 1Gi}
  # A volume of your own in its place, such as `persistentVolumeClaim: {claimName: records}`. Not NFS, for SQLite.
  volume: {}
  # Several KV store replicas need one of these two. A Secret whose key `url` names your Valkey or Redis:
  urlSecret: ""
  # Or one Valkey pod of the release's own, on the claim or volume. It is placed as the KV store is.
  valkey:
    enabled: false
    image: valkey/valkey:9.1
    resources:
      requests: {cpu: 100m, memory: 256Mi}

# split:   prefill pods and decode pods. Pages between pods need RDMA to be fast.
# pair:    both workers in one pod, where pages move by cuda_ipc.
# unified: each worker does both jobs, and no page moves.
layout: split

keys:
  # A Secret with `api-key`, `admin-key`, `mesh-token` and, for the bundled Valkey, a `valkey-password` of letters and
  # digits. Without one, they are generated and kept across upgrades.
  existingSecret: ""

# Time that requests get to finish or move when their pod is stopped. Grace periods follow from it.
drainSeconds: 120
# For every service: log-level, peer-timeout, trace-ratio.
settings: {}
# More variables for every service, such as HF_ENDPOINT or UCX_TLS.
env: []
# Node labels over which the replicas of each service spread, where they can.
spreadOver: [kubernetes.io/hostname]

# Worker pods of any layout. This block and those of the services below also take
# nodeSelector, tolerations, affinity and podAnnotations.
worker:
  # The autoscaler's least and most. Keep the most within the GPUs that you can get: `helm upgrade --wait`
  # times out on pods that stay pending.
  replicas: 1
  maxReplicas: 4
  settings: {}
  gpu:
    resource: nvidia.com/gpu
    # For each pod: one for each rank, or 0 to run on CPUs. A pair of equal sizes can share one worker's GPUs.
    count: 1
  # For a model larger than one GPU. A worker has tp × pp × dp ranks, all in its pod; pp is for prefill only.
  ranks: {tp: 1, pp: 1, dp: 1}
  rdma:
    # The RDMA device plugin's resource, such as rdma/ib. Setting it also adds IPC_LOCK.
    resource: ""
    # Multus networks to attach.
    networks: ""
  resources:
    requests: {cpu: 2, memory: 8Gi}
  sharedMemory: 1Gi
  # The longest that a worker may take to download, load and compile. The last worker of a model waits as long
  # for its replacement.
  startupSeconds: 1200
  # true: an upgrade stops no worker before its replacement is ready, and so needs a free GPU.
  spareGpu: false
  runtimeClassName: ""
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

# In the split layout, what differs from `worker` for one role. In a pair, only `ranks` can.
prefill: {}
decode: {}

tokenizer:
  replicas: 2
  maxReplicas: 8
  settings: {}
  resources:
    requests: {cpu: 1, memory: 512Mi}

scheduler:
  replicas: 2
  settings: {}
  resources:
    requests: {cpu: 250m, memory: 256Mi}

kvstore:
  # See `records` for more than one.
  replicas: 1
  settings: {}
  resources:
    requests: {cpu: 250m, memory: 128Mi}

# Measures demand, keeps the workers' pod deletion cost, and takes upgrades past pending pods.
# It is left out when autoscaling.mode is none.
scaler:
  replicas: 1
  resources:
    requests: {cpu: 50m, memory: 256Mi}

autoscaling:
  # builtin: HPAs, fed by the scaler as the cluster's external metrics API. A cluster has only one of those.
  # adapter: HPAs, fed by your prometheus-adapter with examples/prometheus-adapter/rules.yaml.
  # keda:    ScaledObjects, fed by the Prometheus at prometheusUrl.
  # none:    `replicas` of everything.
  mode: builtin
  prometheusUrl: ""
  # What one pod should carry.
  targets:
    promptTokens: 8192 # prefill
    kvPercent: 80 # decode
    waitingRequests: 16 # decode
    openStreams: 256 # tokenizer
  # How long demand must stay low before pods go.
  scaleDownSeconds: 300

service:
  type: ClusterIP
  annotations: {}

# For the HTTP API.
ingress:
  # Setting it makes the Ingress.
  host: ""
  className: ""
  tlsSecret: ""
  annotations: {}

networkPolicy:
  enabled: true
  # NetworkPolicy peers that may call the APIs, and that may scrape metrics. Empty means anyone.
  clients: []
  monitors: []

tracing:
  # Your collector, by OTLP over gRPC: http://host:4317.
  otlpEndpoint: ""
  # Or a Jaeger of the release's own, which keeps traces in memory.
  jaeger:
    enabled: false
    image: jaegertracing/jaeger:2.21.0
    resources:
      requests: {cpu: 100m, memory: 256Mi}
      limits: {memory: 2Gi}

monitoring:
  # These two need the Prometheus operator.
  serviceMonitor: false
  alerts: false
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard: false
  # Labels by which your Prometheus selects the first two.
  labels: {}
