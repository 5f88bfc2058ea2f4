# One of several models behind a Gateway, which is yours. Each model is a release with values like these.
layout: unified
model:
  name: Qwen/Qwen3-8B
  servedNames: [qwen3-8b, chat]
gateway:
  parentRefs:
    - {name: llm, namespace: gateways}
  hostnames: [llm.example.com]
networkPolicy:
  clients:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: gateways}
