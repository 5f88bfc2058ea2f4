# One node with two GPUs and no RDMA: one pod has both GPUs, and pages move by cuda_ipc.
# Its upgrade is an outage, since the new pod needs the old one's GPUs. To avoid that, use two pods that have
# one GPU and one worker each: `replicas: 2`, `maxReplicas: 2` and `gpu.count: 1`.
layout: pair
model:
  name: Qwen/Qwen3-8B
worker:
  maxReplicas: 1
  gpu: {count: 2}
  resources:
    requests: {cpu: 6}
