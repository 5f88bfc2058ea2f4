{{- /* Mistakes that span several values, which the schema could refuse but not explain. Renders nothing. */}}
{{- $values := .Values }}
{{- range $role := list "prefill" "decode" }}
  {{- $own := index $values $role }}
  {{- if and (eq $values.layout "pair" | ternary (omit $own "ranks") $own) (ne $values.layout "split") }}
    {{- fail (printf "%s applies to layout split, and layout is %s; set these values under worker" $role $values.layout) }}
  {{- end }}
{{- end }}
{{- $components := include "kvbaton.components" . | fromJson }}
{{- range $name, $component := $components }}
  {{- $own := $component.values }}
  {{- range $component.env }}
    {{- if hasPrefix "KVBATON_" .name }}{{ fail (printf "env has %s; settings go in a `settings` map" .name) }}{{ end }}
  {{- end }}
  {{- range keys $values.commonLabels $values.podLabels ($own.podLabels | default dict) }}
    {{- if regexMatch "^(app.kubernetes.io/(name|instance|component|managed-by)$|kvbaton/)" . }}
      {{- fail (printf "the label %s is the chart's own; take it out of commonLabels and podLabels" .) }}
    {{- end }}
  {{- end }}
  {{- if and $component.signals (ne $values.autoscaling.mode "none") }}
    {{- if gt (int $own.replicas) (int $own.maxReplicas) }}
      {{- fail (printf "%s has replicas %d, above its maxReplicas %d" $name (int $own.replicas) (int $own.maxReplicas)) }}
    {{- end }}
  {{- end }}
  {{- if hasKey $own "gpu" }}
    {{- $fits := list }}
    {{- $total := 0 }}
    {{- range $role, $sizes := $component.ranks }}
      {{- if and (gt (int $sizes.pp) 1) (ne $role "prefill") }}
        {{- fail (printf "%s has ranks.pp above 1, which is for prefill only; set prefill.ranks.pp" $role) }}
      {{- end }}
      {{- $total = add $total (mul $sizes.tp $sizes.pp $sizes.dp) }}
    {{- end }}
    {{- if gt (int $own.nodes) 1 }}
      {{- if eq $values.layout "pair" }}
        {{- fail "worker.nodes is above 1, and a pair is one pod; choose layout split or unified" }}
      {{- else if mod $total $own.nodes }}
        {{- fail (printf "%s has %d ranks, which %d nodes cannot share evenly" $name $total (int $own.nodes)) }}
      {{- else if or $own.diskCache.volume $own.sharedCache.url $own.sharedCache.mooncake.enabled }}
        {{- fail (printf "%s has nodes above 1, and such a worker cannot use worker.diskCache or worker.sharedCache" $name) }}
      {{- else if $own.spareGpu }}
        {{- fail (printf "%s has spareGpu, and a worker across nodes always stops before its replacement starts" $name) }}
      {{- else if semverCompare "<1.28.0-0" $.Capabilities.KubeVersion.Version }}
        {{- fail (printf "%s has nodes above 1, which needs Kubernetes 1.28" $name) }}
      {{- else if gt (len (printf "%s-%s-n%d" (include "kvbaton.name" $) $name (sub $own.nodes 1))) 52 }}
        {{- fail "the release's name is too long for its StatefulSets; set fullnameOverride" }}
      {{- end }}
      {{- $total = div $total $own.nodes }}
    {{- end }}
    {{- if and $own.gpu.count (not (or $own.gpu.resource $own.resourceClaims)) }}
      {{- fail (printf "%s has neither gpu.resource nor resourceClaims, so its pods would get no GPU" $name) }}
    {{- end }}
    {{- if and $own.hostNetwork $values.networkPolicy.enabled (not $values.networkPolicy.hostWorkers) }}
      {{- fail (printf "%s has hostNetwork, so the NetworkPolicies would keep it out; give its nodes' addresses in networkPolicy.hostWorkers" $name) }}
    {{- end }}
    {{- if and $own.hostNetwork $own.rdma.networks }}
      {{- fail (printf "%s has hostNetwork, and Multus attaches no rdma.networks to such a pod" $name) }}
    {{- end }}
    {{- if and (eq $component.command "pair") (deepEqual $component.ranks.prefill $component.ranks.decode) }}{{ $fits = list (div $total 2 | int) }}{{ end }}
    {{- $fits = append $fits (int $total) }}
    {{- if and $own.gpu.count (not (has (int $own.gpu.count) $fits)) }}
      {{- fail (printf "%s has gpu.count %d, and its ranks need %s in each pod" $name (int $own.gpu.count) (join " or " $fits)) }}
    {{- end }}
    {{- include "kvbaton.checkCaches" $component }}
    {{- if and $component.rdma (eq (toString $own.settings.transport) "grpc") }}
      {{- fail (printf "%s has rdma, which its setting transport: grpc would leave unused" $name) }}
    {{- end }}
    {{- if and $component.rdma $values.keys.meshTlsSecret (ne (toString $own.settings.transport) "ucx") }}
      {{- fail (printf "%s has rdma, which mutual TLS leaves unused, as it cannot encrypt that. To move pages unencrypted, set worker.settings.transport to ucx" $name) }}
    {{- end }}
    {{- if and (get $own.settings "rdma-device") (not $component.rdma) }}
      {{- fail (printf "%s has the setting rdma-device, which needs rdma.resource, rdma.resources or rdma.enabled" $name) }}
    {{- end }}
    {{- $setBy := dict "nvidia.com/gpu" "gpu.count" $own.gpu.resource "gpu.count" $own.rdma.resource "rdma.resource" }}
    {{- range $resource, $_ := $own.rdma.resources }}{{ $_ := set $setBy $resource "rdma.resources" }}{{ end }}
    {{- range $resource, $field := $setBy }}
      {{- range $kind, $amounts := $own.resources }}
        {{- if hasKey $amounts $resource }}
          {{- fail (printf "%s has %s in resources.%s; %s sets that" $name $resource $kind $field) }}
        {{- end }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}
{{- $workers := include "kvbaton.workers" . | fromJson }}
{{- if $workers.toZero }}
  {{- if eq $values.autoscaling.mode "none" }}
    {{- fail "workers have replicas 0, and with autoscaling.mode none nothing would start one; choose builtin, adapter or keda" }}
  {{- end }}
  {{- if and $components.prefill (or $components.prefill.values.replicas $components.decode.values.replicas) }}
    {{- fail "one role has replicas 0 and the other does not; workers scale to zero together, and layout unified has one role" }}
  {{- end }}
  {{- if eq (toString (get $values.tokenizer.settings "cold-start-timeout")) "0" }}
    {{- fail "workers have replicas 0, and with cold-start-timeout 0 no request could wake them" }}
  {{- end }}
{{- else if ne (int $values.autoscaling.idleSeconds) 900 }}
  {{- fail "autoscaling.idleSeconds needs worker.replicas 0" }}
{{- end }}
{{- range $field, $target := $values.targets }}
  {{- if and $target (lt (float64 $target) 1.0) }}
    {{- fail (printf "targets.%s is in milliseconds, and %v is less than one" $field $target) }}
  {{- end }}
{{- end }}
{{- if or $values.targets.ttftMs $values.targets.tpotMs }}
  {{- range $field, $usual := dict "promptTokens" 8192 "kvPercent" 80 "waitingRequests" 16 }}
    {{- if ne (int (index $values.autoscaling.targets $field)) $usual }}
      {{- fail (printf "autoscaling.targets.%s has no use beside a latency target; workers then scale by autoscaling.targets.busyPercent" $field) }}
    {{- end }}
  {{- end }}
{{- else if ne (int $values.autoscaling.targets.busyPercent) 80 }}
  {{- fail "autoscaling.targets.busyPercent needs targets.ttftMs or targets.tpotMs" }}
{{- end }}
{{- if eq $values.layout "split" }}
  {{- $onCpu := list (empty $components.prefill.values.gpu.count) (empty $components.decode.values.gpu.count) }}
  {{- if and (ne (first $onCpu) (last $onCpu)) (eq ($values.worker.settings.dtype | default "auto") "auto") }}
    {{- fail "one role is on CPUs and one on GPUs, which choose different types and could not pair; set worker.settings.dtype" }}
  {{- end }}
{{- end }}

{{- $volumes := include "kvbaton.volumes" (list . "tokenizer" $components.tokenizer) | fromJson }}
{{- $taken := list "/tmp" "/cache" "/model" "/dev/shm" "/disk-cache" "/secrets/mesh" "/secrets/mesh-tls" "/secrets/tenants" }}
{{- range $values.mounts }}
  {{- if has .path $taken }}{{ fail (printf "mounts: the path %s is taken" .path) }}{{ end }}
  {{- $taken = append $taken .path }}
{{- end }}
{{- with get $values.tokenizer.settings "record-dir" }}
  {{- if ne (include "kvbaton.access" (list $volumes .)) "writable" }}
    {{- fail (printf "record-dir %s is read-only in a pod; put it in one of `mounts` that is writable, or in /tmp" .) }}
  {{- end }}
{{- else }}
  {{- if $values.tokenizer.settings.record }}{{ fail "the setting record needs record-dir" }}{{ end }}
{{- end }}
{{- range get $values.model.settings "load-roots" | splitList "," }}
  {{- if and (trim .) (not (hasPrefix "hf://" (trim .))) }}
    {{- $root := trim . | clean }}
    {{- $mounted := include "kvbaton.access" (list (omit $volumes "tmp") $root) }}
    {{- range $values.mounts }}{{ if hasPrefix (printf "%s/" $root) .path }}{{ $mounted = true }}{{ end }}{{ end }}
    {{- if not $mounted }}{{ fail (printf "load-roots names %s, which no pod would have; add it to `mounts`" $root) }}{{ end }}
  {{- end }}
{{- end }}

{{- with $values.worker }}
  {{- if and (not .diskCache.volume) (ne (float64 .diskCache.gib) 100.0) }}
    {{- fail "worker.diskCache.gib needs worker.diskCache.volume" }}
  {{- end }}
  {{- if and .sharedCache.url .sharedCache.mooncake.enabled }}
    {{- fail "worker.sharedCache.url and worker.sharedCache.mooncake.enabled both name the shared cache; set one" }}
  {{- end }}
  {{- range $kind, $amounts := .sharedCache.mooncake.stores.resources }}
    {{- if hasKey $amounts "memory" }}
      {{- fail (printf "worker.sharedCache.mooncake.stores has memory in resources.%s; its gib sets that" $kind) }}
    {{- end }}
  {{- end }}
{{- end }}

{{- with $values.records }}
  {{- if and .urlSecret (or .valkey.enabled .volume) }}
    {{- fail "records.urlSecret names an outside database, so records.valkey.enabled and records.volume have no use" }}
  {{- end }}
  {{- if and (or .urlSecret .volume) (or .claim.storageClass (ne .claim.size "1Gi")) }}
    {{- fail "records.claim has no use beside records.urlSecret or records.volume" }}
  {{- end }}
  {{- if and (gt (int $values.kvstore.replicas) 1) (not (or .urlSecret .valkey.enabled)) }}
    {{- fail "kvstore.replicas is above 1, and pods cannot share SQLite; set records.valkey.enabled or records.urlSecret" }}
  {{- end }}
{{- end }}
{{- if $values.model.volume }}
  {{- range $field := list "revision" "tokenSecret" }}
    {{- if index $values.model $field }}{{ fail (printf "model.%s applies to the hub, and model.volume is set" $field) }}{{ end }}
  {{- end }}
{{- else if $values.model.path }}
  {{- fail "model.path is a folder of model.volume, which is not set" }}
{{- end }}
{{- if ne (eq $values.autoscaling.mode "keda") (ne $values.autoscaling.prometheusUrl "") }}
  {{- fail "autoscaling.mode keda and autoscaling.prometheusUrl go together" }}
{{- end }}
{{- if and $values.tracing.jaeger.enabled $values.tracing.otlpEndpoint }}
  {{- fail "tracing.jaeger.enabled and tracing.otlpEndpoint both say where traces go; set one" }}
{{- end }}
{{- if not $values.ingress.host }}
  {{- range $field, $value := $values.ingress }}
    {{- if $value }}{{ fail (printf "ingress.%s needs ingress.host" $field) }}{{ end }}
  {{- end }}
{{- end }}
{{- if not $values.gateway.parentRefs }}
  {{- range $field, $value := pick $values.gateway "hostnames" "adapters" "catchAll" }}
    {{- if $value }}{{ fail (printf "gateway.%s needs gateway.parentRefs" $field) }}{{ end }}
  {{- end }}
{{- end }}
{{- if not $values.networkPolicy.enabled }}
  {{- range $field, $value := $values.networkPolicy }}
    {{- if $value }}{{ fail (printf "networkPolicy.%s needs networkPolicy.enabled" $field) }}{{ end }}
  {{- end }}
{{- end }}
{{- if and $values.monitoring.labels (not (or $values.monitoring.serviceMonitor $values.monitoring.alerts)) }}
  {{- fail "monitoring.labels needs monitoring.serviceMonitor or monitoring.alerts" }}
{{- end }}
