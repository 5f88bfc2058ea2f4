# On top of the CPU trial: small limits and short timers, so that a dozen streams are a heavy load.
settings: {peer-timeout: 20} # every pod may be on the same two cores
tokenizer:
  replicas: 2
  maxReplicas: 3
worker:
  startupSeconds: 300
  settings: {max-running: 4, kv-tokens: 65536}
  resources:
    requests: {cpu: 100m, memory: 512Mi}
autoscaling:
  targets: {promptTokens: 400, waitingRequests: 3, openStreams: 5}
  scaleDownSeconds: 20
