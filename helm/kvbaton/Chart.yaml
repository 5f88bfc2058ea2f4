apiVersion: v2
name: kvbaton
description: LLM serving with prefill and decode on separate GPUs
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0" # gRPC probes
