# templates/monitoring.yaml places the panels, and turns the word in each pair of braces into the release's labels.
schemaVersion: 39
refresh: 30s
time: {from: now-1h, to: now}
templating:
  list:
    - {name: datasource, type: datasource, query: prometheus}
panels:
  - title: Requests a second
    fieldConfig: {defaults: {unit: reqps}}
    targets:
      - refId: A
        legendFormat: '{{outcome}}'
        expr: 'sum by (outcome) (rate(kvbaton_requests_total{OURS}[2m]))'
  - title: Tokens a second
    fieldConfig: {defaults: {unit: short}}
    targets:
      - refId: A
        legendFormat: prompt
        expr: 'sum(rate(kvbaton_prompt_tokens_total{OURS}[2m]))'
      - refId: B
        legendFormat: cached
        expr: 'sum(rate(kvbaton_cached_prompt_tokens_total{OURS}[2m]))'
      - refId: C
        legendFormat: output
        expr: 'sum(rate(kvbaton_completion_tokens_total{OURS}[2m]))'
  - title: Open streams
    fieldConfig: {defaults: {unit: short}}
    targets:
      - refId: A
        legendFormat: '{{pod}}'
        expr: 'kvbaton_open_streams{OURS}'
      - refId: B
        legendFormat: held for a cold start
        expr: 'sum(kvbaton_held_requests{OURS})'
  - title: Time to first token (TTFT)
    fieldConfig: {defaults: {unit: s}}
    targets:
      - refId: A
        legendFormat: median
        expr: 'histogram_quantile(0.5, sum by (le) (rate(kvbaton_first_token_seconds_bucket{OURS}[2m])))'
      - refId: B
        legendFormat: p99
        expr: 'histogram_quantile(0.99, sum by (le) (rate(kvbaton_first_token_seconds_bucket{OURS}[2m])))'
      - refId: C
        legendFormat: target
        expr: 'max(kvbaton_target_seconds{OURS,target="ttft"})'
  - title: Inter-token latency (ITL)
    fieldConfig: {defaults: {unit: s}}
    targets:
      - refId: A
        legendFormat: median
        expr: 'histogram_quantile(0.5, sum by (le) (rate(kvbaton_inter_token_seconds_bucket{OURS}[2m])))'
      - refId: B
        legendFormat: p99
        expr: 'histogram_quantile(0.99, sum by (le) (rate(kvbaton_inter_token_seconds_bucket{OURS}[2m])))'
      - refId: C
        legendFormat: TPOT target
        expr: 'max(kvbaton_target_seconds{OURS,target="tpot"})'
  - title: Requests that met the targets
    fieldConfig: {defaults: {unit: percentunit, max: 1}}
    targets:
      - refId: A
        legendFormat: '{{target}}'
        expr: >-
          sum by (target) (rate(kvbaton_target_requests_total{OURS,outcome="met"}[2m]))
          / sum by (target) (rate(kvbaton_target_requests_total{OURS}[2m]))
  - title: Workers for the targets
    fieldConfig: {defaults: {unit: short}}
    targets:
      - refId: A
        legendFormat: needed
        expr: 'max(kvbaton_demand_workers{OURS})'
      - refId: B
        legendFormat: registered
        expr: 'max(kvbaton_members{OURS})'
  - title: Wait in the scheduler, p99
    fieldConfig: {defaults: {unit: s}}
    targets:
      - refId: A
        legendFormat: p99
        expr: 'histogram_quantile(0.99, sum by (le) (rate(kvbaton_queue_seconds_bucket{OURS}[2m])))'
  - title: Demand
    fieldConfig: {defaults: {unit: short}}
    targets:
      - refId: A
        legendFormat: prompt tokens
        expr: 'max(kvbaton_demand_prompt_tokens{OURS})'
      - refId: B
        legendFormat: kv percent
        expr: 'max(kvbaton_demand_kv_percent{OURS})'
      - refId: C
        legendFormat: waiting requests
        expr: 'max(kvbaton_demand_waiting_requests{OURS})'
  - title: KV held by requests
    fieldConfig: {defaults: {unit: percentunit}}
    targets:
      - refId: A
        legendFormat: '{{pod}} {{endpoint}}'
        expr: 'vllm:kv_cache_usage_perc{OURS,component!="tokenizer"}'
  - title: Pods
    fieldConfig: {defaults: {unit: short}}
    targets:
      - refId: A
        legendFormat: '{{component}}'
        expr: 'count by (component) (up{OURS,endpoint="metrics"} == 1)'
  - title: Pages moved, by transport
    fieldConfig: {defaults: {unit: Bps}}
    targets:
      - refId: A
        legendFormat: '{{transport}}'
        expr: 'sum by (transport) (rate(kvbaton_transfer_bytes_total{OURS}[2m]))'
  - title: Transfer time, p99
    fieldConfig: {defaults: {unit: s}}
    targets:
      - refId: A
        legendFormat: '{{transport}}'
        expr: 'histogram_quantile(0.99, sum by (le, transport) (rate(kvbaton_transfer_seconds_bucket{OURS}[2m])))'
  - title: Failovers, migrations and preemptions a second
    fieldConfig: {defaults: {unit: short}}
    targets:
      - refId: A
        legendFormat: failovers
        expr: 'sum(rate(kvbaton_failovers_total{OURS}[2m]))'
      - refId: B
        legendFormat: migrations
        expr: 'sum(rate(kvbaton_migrations_total{OURS}[2m]))'
      - refId: C
        legendFormat: preemptions
        expr: 'sum(rate(kvbaton_retractions_total{OURS}[2m]))'
  - title: Cached tokens a second, by tier
    fieldConfig: {defaults: {unit: short}}
    targets:
      - refId: A
        legendFormat: '{{tier}}'
        expr: 'sum by (tier) (rate(kvbaton_cache_hit_tokens_total{OURS}[2m]))'
  - title: Cache traffic, by tier
    fieldConfig: {defaults: {unit: Bps}}
    targets:
      - refId: A
        legendFormat: '{{tier}} {{direction}}'
        expr: 'sum by (tier, direction) (rate(kvbaton_cache_bytes_total{OURS}[2m]))'
  - title: Cache read and write time, p99
    fieldConfig: {defaults: {unit: s}}
    targets:
      - refId: A
        legendFormat: '{{tier}} {{direction}}'
        expr: 'histogram_quantile(0.99, sum by (le, tier, direction) (rate(kvbaton_cache_seconds_bucket{OURS}[2m])))'
  - title: Cache in use, by tier
    fieldConfig: {defaults: {unit: percentunit}}
    targets:
      - refId: A
        legendFormat: '{{tier}}'
        expr: >-
          sum by (tier) (kvbaton_cache_pages{OURS,state="used"})
          / (sum by (tier) (kvbaton_cache_pages{OURS,state="capacity"}) > 0)
  - title: Cache failures a second, by tier
    fieldConfig: {defaults: {unit: short}}
    targets:
      - refId: A
        legendFormat: '{{tier}}'
        expr: 'sum by (tier) (rate(kvbaton_cache_failures_total{OURS}[2m]))'
  - title: Tokens a second, by tenant
    fieldConfig: {defaults: {unit: short}}
    targets:
      - refId: A
        legendFormat: '{{tenant}} {{kind}}'
        expr: 'topk(20, sum by (tenant, kind) (rate(kvbaton_tenant_tokens_total{OURS,kind!="cached"}[2m])))'
  - title: TTFT p99, by tenant
    fieldConfig: {defaults: {unit: s}}
    targets:
      - refId: A
        legendFormat: '{{tenant}}'
        expr: 'topk(10, histogram_quantile(0.99, sum by (le, tenant) (rate(kvbaton_tenant_first_token_seconds_bucket{OURS}[2m]))))'
  - title: Open streams, by tenant
    fieldConfig: {defaults: {unit: short}}
    targets:
      - refId: A
        legendFormat: '{{tenant}}'
        expr: 'topk(10, sum by (tenant) (kvbaton_tenant_open_streams{OURS}))'
  - title: Requests a second, by tenant
    fieldConfig: {defaults: {unit: reqps}}
    targets:
      - refId: A
        legendFormat: '{{tenant}} {{outcome}}'
        expr: 'topk(20, sum by (tenant, outcome) (rate(kvbaton_tenant_requests_total{OURS}[2m])))'
  - title: Calls refused by a tenant's limit
    fieldConfig: {defaults: {unit: reqps}}
    targets:
      - refId: A
        legendFormat: '{{tenant}} {{limit}}'
        expr: 'topk(10, sum by (tenant, limit) (rate(kvbaton_tenant_limited_total{OURS}[2m])))'
