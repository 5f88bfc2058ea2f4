# Many nodes with RDMA: workers scale and change roles to meet the targets. The claims, the Secret and the collector are yours.
model:
  name: meta-llama/Llama-3.1-8B-Instruct
  tokenSecret: hub-token
  settings: {load-roots: /adapters}
mounts:
  - path: /adapters
    volume:
      persistentVolumeClaim: {claimName: adapters} # ReadOnlyMany or ReadWriteMany
records:
  valkey: {enabled: true}
kvstore: {replicas: 2}
cache:
  persistentVolumeClaim: {claimName: kvbaton-cache} # ReadWriteMany
spreadOver: [topology.kubernetes.io/zone, kubernetes.io/hostname]
targets: {ttftMs: 1000, tpotMs: 25}
settings: {trace-ratio: 0.01}
worker:
  rdma: {resource: rdma/ib, networks: ib-network}
  settings: {transport: ucx, max-adapters: 8}
  spareGpu: true
  memoryPerGpu: 192Gi
  resources:
    requests: {cpu: 6}
  diskCache:
    volume: {emptyDir: {}}
    gib: 200
  sharedCache:
    mooncake:
      enabled: true
      stores: {replicas: 4, gib: 128}
prefill: {replicas: 2, maxReplicas: 8}
decode: {replicas: 4, maxReplicas: 24}
tokenizer: {replicas: 3, maxReplicas: 16}
ingress: {host: llm.example.com, tlsSecret: llm-tls}
networkPolicy:
  monitors:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
tracing:
  otlpEndpoint: http://otel-collector.monitoring:4317
monitoring: {serviceMonitor: true, alerts: true, dashboard: true}
