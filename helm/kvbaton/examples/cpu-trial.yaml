# No GPU: a small model on a laptop's cluster, with Jaeger. Needs about 2 cores and 6 GiB.
worker:
  maxReplicas: 2
  gpu: {count: 0}
  settings: {kv-tokens: 8192, threads: 1, host-cache-gib: 0.25}
  resources:
    requests: {cpu: 250m, memory: 1536Mi}
tokenizer:
  replicas: 1
  resources:
    requests: {cpu: 100m}
scheduler:
  resources:
    requests: {cpu: 50m}
kvstore:
  resources:
    requests: {cpu: 50m}
tracing:
  jaeger: {enabled: true}
