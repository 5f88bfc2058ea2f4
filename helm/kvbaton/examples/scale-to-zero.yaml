# A model that is seldom used: it holds no GPU after ten idle minutes, and scales on its latency targets under load.
# The claim is yours. It keeps the weights and the compiled kernels, so that a cold start only loads them.
layout: unified
model:
  name: Qwen/Qwen3-8B
cache:
  persistentVolumeClaim: {claimName: kvbaton-cache} # ReadWriteMany
targets: {ttftMs: 1000, tpotMs: 25}
worker:
  replicas: 0
autoscaling:
  idleSeconds: 600
