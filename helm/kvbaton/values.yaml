# Each `settings` map takes flags of docs/settings.md without their leading dashes: `kv-tokens: 65536`.
# `tokenizer` is the API server, and `scheduler` routes requests to workers.

# The name that all objects start with. By default it is the release's name, with `-kvbaton` unless it has that word.
fullnameOverride: ""
# For every object and pod.
commonLabels: {}

image:
  # Where `make push` put kvbaton-services and kvbaton-worker.
  registry: ""
  # In place of kvbaton-services. Workers run it too, unless worker.image names theirs.
  repository: ""
  # The chart's appVersion if empty.
  tag: ""
  # sha256:..., in place of the tag.
  digest: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

model:
  # The hub name. With `volume`, only the name that clients ask for.
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  # The names that clients may ask for, in place of `name`. Metrics use the first.
  servedNames: []
  # Use a commit. With a branch, a pod that starts later may get a newer model, and cannot pair with the others.
  revision: ""
  # A Secret whose key `token` is the hub's token.
  tokenSecret: ""
  # A volume that holds the model, which all API servers and workers mount at the same time, such as
  # `persistentVolumeClaim: {claimName: models, readOnly: true}`.
  volume: {}
  # The model's folder in that volume.
  path: ""
  # For both API servers and workers: context-length, config-override, trust-remote-code, pooling, load-roots.
  settings: {}

# A volume for downloaded weights and compiled kernels, which all API servers and workers mount at the same time.
# Without one, each new pod downloads and compiles again.
cache: {}

# More volumes for all API servers and workers, such as the folders of load-roots. Each is read-only unless it has
# `writable: true`: `- {path: /adapters, volume: {persistentVolumeClaim: {claimName: adapters}}}`.
mounts: []

# The metadata store, which holds sessions, stored responses, the list of LoRA adapters and the weight version.
# By default it is SQLite on a claim.
records:
  # The chart creates this claim, and keeps it on uninstall. Without a class, the cluster must have a default one.
  claim: {storageClass: "", size: 1Gi}
  # Your own volume instead, such as `persistentVolumeClaim: {claimName: records}`. SQLite cannot use NFS.
  volume: {}
  # Several KV store replicas need `urlSecret` or `valkey`.
  # A Secret whose key `url` points to your Valkey or Redis.
  urlSecret: ""
  # A bundled Valkey pod on the claim or volume. It is scheduled by the same rules as the KV store's pod.
  valkey:
    enabled: false
    image: valkey/valkey:9.1
    resources:
      requests: {cpu: 100m, memory: 256Mi}

# split:   disaggregated, with prefill pods and decode pods. KV transfer between pods needs RDMA to be fast.
# pair:    disaggregated, with both workers in one pod. KV transfer uses cuda_ipc. With one GPU, it is one worker.
# unified: colocated. Each worker runs both prefill and decode, with no KV transfer.
layout: split

# Latency targets in milliseconds, or 0 for none: the time to first token, and a request's mean time per output token.
# They steer batching, placement, admission, the workers' roles and autoscaling.
targets:
  ttftMs: 0
  tpotMs: 0

keys:
  # A Secret with `api-key`, `admin-key`, `mesh-token` and, for the bundled Valkey, a `valkey-password` of letters and
  # digits. Without one, a hook generates them once, in a Secret that outlives the release.
  existingSecret: ""
  # A Secret whose key `tenants.yaml` has the tenants of docs/tenants.md. API servers follow its changes.
  tenantsSecret: ""
  # A Secret with `tls.crt`, `tls.key` and `ca.crt`, for mutual TLS between services. Its DNS name is `kvbaton`.
  meshTlsSecret: ""

# Time that requests get to finish or migrate when their pod is stopped. The pods' grace periods are derived from it.
drainSeconds: 120
# For every service: log-level, peer-timeout, trace-ratio.
settings: {}
# More variables for every service, such as HF_ENDPOINT or UCX_TLS.
env: []
envFrom: []
# For every pod.
podLabels: {}
priorityClassName: ""
schedulerName: ""
# A null removes a field, as OpenShift needs for the three ids.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
# For the accounts of the API servers, schedulers, workers and scaler. Each of those blocks takes this too.
serviceAccount:
  annotations: {}
# Node labels over which the replicas of each service spread, where they can.
spreadOver: [kubernetes.io/hostname]

# Worker pods of any layout. This block and those of the services below also take nodeSelector, tolerations, affinity,
# podAnnotations, podLabels, priorityClassName, schedulerName, podSecurityContext, env, envFrom, initContainers,
# extraContainers and extraVolumes.
worker:
  # The autoscaler's minimum and maximum. Keep the maximum within the GPUs that you can get: `helm upgrade --wait`
  # times out on pods that stay pending. With `replicas: 0`, idle workers stop, and a request waits for the first.
  replicas: 1
  maxReplicas: 4
  settings: {}
  # In place of kvbaton-worker and the tag.
  image: {repository: "", digest: ""}
  gpu:
    # Empty if the GPUs come from resourceClaims.
    resource: nvidia.com/gpu
    # GPUs per pod: one per rank, or 0 to run on CPUs. A pair's two workers can share GPUs if their sizes are equal.
    count: 1
  # For a model larger than one GPU. A worker has tp × pp × dp ranks; pp is for prefill only.
  ranks: {tp: 1, pp: 1, dp: 1}
  # For a model larger than one node: the pods among which a worker's ranks are divided. `replicas` counts workers.
  nodes: 1
  rdma:
    # The RDMA device plugin's resource, such as rdma/ib. Setting it also adds IPC_LOCK.
    resource: ""
    # Or several, with their counts: `{vpc.amazonaws.com/efa: 4}`.
    resources: {}
    # Adds IPC_LOCK alone, for cards that come from resourceClaims.
    enabled: false
    # Multus networks to attach.
    networks: ""
  # Devices by dynamic resource allocation: `- {name: gpus, resourceClaimTemplateName: eight-gpus}`.
  resourceClaims: []
  # One worker pod on each node, on its network. No NetworkPolicy guards such a pod. Needs networkPolicy.hostWorkers.
  hostNetwork: false
  # The pod's memory limit, for each of its GPUs. The host cache takes up to half of the limit, and the pod requests
  # that half. A pod without GPUs requests 8Gi and has no limit. Memory in `resources` overrides all of this.
  memoryPerGpu: 64Gi
  resources:
    requests: {cpu: 2}
  sharedMemory: 1Gi
  # The time that a worker may take to download, load and compile. In an upgrade, the last worker of a model
  # waits this long for its replacement. With `replicas: 0`, a request waits this long, and two minutes more.
  startupSeconds: 1200
  # If true, an upgrade stops no worker before its replacement is ready. That needs a free GPU.
  spareGpu: false
  runtimeClassName: ""
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  # KV on a disk. `prefill` and `decode` cannot override this or `sharedCache`.
  diskCache:
    # Any volume source turns it on: `emptyDir: {}`, or to outlive the pod, a hostPath that user 10001 can write to.
    volume: {}
    # For each worker. A pair has two.
    gib: 100
  # KV that all workers share, in a Mooncake Store.
  sharedCache:
    # The master of your own store: mooncake://host:port.
    url: ""
    # Or a bundled one, over TCP. `master` and `stores` also take nodeSelector, tolerations and affinity.
    mooncake:
      enabled: false
      master:
        resources:
          requests: {cpu: 500m, memory: 512Mi}
      stores:
        replicas: 2
        # The KV that each holds. Its memory request and limit follow from this.
        gib: 32
        resources:
          requests: {cpu: 1}

# Overrides of `worker` for one role in the split layout. In the pair layout, only `ranks` can be overridden.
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
  # More than one replica needs Valkey or Redis: see `records`.
  replicas: 1
  settings: {}
  # Its prefix index adds about 0.4 MiB for each worker with a disk cache, and half of that without.
  resources:
    requests: {cpu: 250m, memory: 128Mi}

# Measures demand, sets the workers' pod deletion cost, takes workers to and from zero, and keeps upgrades moving
# while pods are pending. It is left out when autoscaling.mode is none.
scaler:
  replicas: 1
  resources:
    requests: {cpu: 50m, memory: 256Mi}

autoscaling:
  # builtin: HPAs, fed by the scalers as the cluster's external metrics API. Releases share it, but KEDA cannot.
  # adapter: HPAs, fed by your prometheus-adapter with examples/prometheus-adapter/rules.yaml.
  # keda:    ScaledObjects, fed by the Prometheus at prometheusUrl.
  # none:    every service runs its fixed `replicas`.
  mode: builtin
  prometheusUrl: ""
  # The target load for one pod.
  targets:
    # Workers, with a latency target: the share of the load at which they could just meet it.
    busyPercent: 80
    # Workers, without one.
    promptTokens: 8192 # prefill
    kvPercent: 80 # decode
    waitingRequests: 16 # decode
    # API servers.
    openStreams: 256
  # How long demand must stay low before pods are removed.
  scaleDownSeconds: 300
  # With `worker.replicas: 0`: how long after the last request the last workers stop.
  idleSeconds: 900

service:
  type: ClusterIP
  # PreferDualStack gives it an address of each family.
  ipFamilyPolicy: ""
  annotations: {}

# For the HTTP API.
ingress:
  # The chart creates an Ingress if this is set.
  host: ""
  className: ""
  tlsSecret: ""
  annotations: {}

# Several models behind one address, by the Gateway API. See docs/gateway.md.
gateway:
  # The chart creates an HTTPRoute if this names a Gateway: `- {name: llm, namespace: gateways}`.
  parentRefs: []
  hostnames: []
  # The route takes requests that have a served name, or one of these LoRA adapters, in this header.
  modelHeader: X-Gateway-Model-Name
  adapters: []
  # It also takes the requests that no route matches by name.
  catchAll: false
  # The limit on a whole answer: 0s for none. Empty leaves it to the gateway.
  timeout: 0s
  # The chart creates an InferencePool, and routes to it, if this names your endpoint picker's Service.
  endpointPicker: {service: "", port: 9002}

networkPolicy:
  enabled: true
  # NetworkPolicy peers that may call the APIs, and that may scrape metrics. Empty means anyone.
  clients: []
  monitors: []
  # With worker.hostNetwork, the peers that are the workers' nodes: `- ipBlock: {cidr: 10.0.8.0/24}`.
  hostWorkers: []

tracing:
  # Your collector, by OTLP over gRPC: http://host:4317.
  otlpEndpoint: ""
  # Or a bundled Jaeger, which keeps traces in memory.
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
  # Labels by which your Prometheus selects the ServiceMonitor and the alert rules.
  labels: {}
