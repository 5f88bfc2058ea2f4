# A model that is larger than a node: each worker is two pods of eight GPUs, with RDMA between them.
# The claim and the RDMA resources are yours.
model:
  name: deepseek-ai/DeepSeek-V3.1
  volume:
    persistentVolumeClaim: {claimName: deepseek, readOnly: true} # ReadOnlyMany
worker:
  nodes: 2
  gpu: {count: 8}
  maxReplicas: 2
  rdma:
    resources: {rdma/rail0: 1, rdma/rail1: 1}
  sharedMemory: 16Gi
  startupSeconds: 3600
  resources:
    requests: {cpu: 32}
prefill:
  ranks: {tp: 8, pp: 2}
decode:
  ranks: {dp: 16}
