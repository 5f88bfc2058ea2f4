# The word in each pair of braces becomes the release's labels.
groups:
  - name: kvbaton
    rules:
      - alert: KvbatonNoWorker
        expr: 'absent(kvbaton_members{OURS} > 0)'
        for: 5m
        labels: {severity: critical}
        annotations: {summary: No worker is registered with a KV store.}
      - alert: KvbatonRequestsFail
        expr: >-
          sum(rate(kvbaton_requests_total{OURS,outcome=~"unavailable|internal|resource_exhausted"}[5m]))
          / sum(rate(kvbaton_requests_total{OURS}[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations: {summary: Over 1% of requests fail or are refused.}
      - alert: KvbatonTargetsMissed
        expr: >-
          sum(rate(kvbaton_target_requests_total{OURS,target="all",outcome="met"}[5m]))
          / sum(rate(kvbaton_target_requests_total{OURS,target="all"}[5m])) < 0.9
        for: 15m
        labels: {severity: warning}
        annotations: {summary: Under 90% of requests meet the latency targets. Check maxReplicas and pending pods.}
      - alert: KvbatonQueueStays
        expr: 'sum(kvbaton_queued_requests{OURS}) > 0'
        for: 15m
        labels: {severity: warning}
        annotations: {summary: Requests have been queueing for 15 minutes. Check maxReplicas and pending pods.}
      - alert: KvbatonSlowTransport
        expr: 'sum by (pod, transport) (rate(kvbaton_transfer_bytes_total{OURS,transport=~"tcp|grpc|emulated"}[5m])) > 0'
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.pod }} reads pages by {{ $labels.transport }}."}
      - alert: KvbatonDamagedPages
        expr: 'increase(kvbaton_checksum_mismatches_total{OURS}[15m]) > 0'
        labels: {severity: critical}
        annotations: {summary: "Pages arrived damaged at {{ $labels.pod }}."}
      - alert: KvbatonLeak
        expr: 'kvbaton_leaked{OURS} > 0'
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.pod }} cannot account for some of its pages."}
      - alert: KvbatonCacheFails
        expr: 'sum by (tier) (rate(kvbaton_cache_failures_total{OURS,tier=~"disk|shared"}[5m])) > 0.1'
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "The {{ $labels.tier }} cache keeps failing, so prompts are computed again. See the workers' logs."}
      - alert: KvbatonTenantLimited
        expr: 'sum by (tenant, limit) (rate(kvbaton_tenant_limited_total{OURS}[5m])) > 0.1'
        for: 30m
        labels: {severity: info}
        annotations: {summary: "{{ $labels.tenant }} keeps reaching its {{ $labels.limit }}."}
      - alert: KvbatonTenantRefused
        expr: >-
          sum by (tenant) (rate(kvbaton_tenant_requests_total{OURS,outcome=~"unavailable|internal|resource_exhausted"}[5m]))
          / sum by (tenant) (rate(kvbaton_tenant_requests_total{OURS}[5m])) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Over 5% of the requests of {{ $labels.tenant }} fail, or are refused for overload."}
      - alert: KvbatonKeysRejected
        expr: 'kvbaton_api_keys_rejected{OURS} > 0'
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.pod }} cannot read the tenants' file. Revoked keys still work there, and new pods will not start."}
