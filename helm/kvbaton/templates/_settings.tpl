{{/* Kubernetes would expand $(NAME) in a value. Helm reads every number as a float, and would print 1e+06. */}}
{{- define "kvbaton.text" -}}
{{- ternary (toString .) (toJson .) (kindIs "string" .) | replace "$" "$$" | toJson -}}
{{- end -}}

{{- define "kvbaton.keyVariable" -}}
- name: KVBATON_{{ last . | upper | replace "-" "_" }}
  valueFrom:
    secretKeyRef: {name: {{ include "kvbaton.keys" (first .) | quote }}, key: {{ last . }}}
{{- end -}}

{{- define "kvbaton.valkeyPassword" -}}
- name: VALKEY_PASSWORD
  valueFrom:
    secretKeyRef: {name: {{ include "kvbaton.keys" . | quote }}, key: valkey-password}
{{- end -}}

{{/* The scaler's settings for sizing the workers, and for taking them to zero. */}}
{{- define "kvbaton.scalingSettings" -}}
{{- $scaling := .Values.autoscaling -}}
{{- $workers := include "kvbaton.workers" . | fromJson -}}
{{- $set := dict "busy-percent" $scaling.targets.busyPercent -}}
{{- $all := include "kvbaton.components" . | fromJson -}}
{{- $routing := .Values.scheduler.settings -}}
{{- $adapts := and (ne (toString (get $routing "adaptive-roles")) "false") (ne (get $routing "handoff") "always") -}}
{{- if and $all.prefill $adapts (eq (int $all.prefill.values.ranks.pp) 1) -}}
  {{- /* Either kind of pod can do either job. In this ratio, both reach their maximum together. */ -}}
  {{- $most := $all.prefill.values.maxReplicas -}}
  {{- $_ := set $set "prefill-share" (divf $most (add $most $all.decode.values.maxReplicas)) -}}
{{- end -}}
{{- if ne $scaling.mode "keda" -}}
  {{- $_ := set $set "deployments" (join "," $workers.names) -}}
  {{- if $workers.toZero -}}
    {{- $_ := merge $set (dict "idle-seconds" $scaling.idleSeconds "startup-seconds" $workers.startup) -}}
  {{- end -}}
{{- end -}}
{{- toJson $set -}}
{{- end -}}

{{/* Takes (list $ name component): the variables that the chart gives the container. */}}
{{- define "kvbaton.env" -}}
{{- $root := index . 0 -}}
{{- $name := index . 1 -}}
{{- $component := index . 2 -}}
{{- $values := $root.Values -}}
{{- $release := include "kvbaton.name" $root -}}
{{- $isWorker := hasKey $component.values "gpu" -}}
{{- $hasModel := or $isWorker (eq $name "tokenizer") -}}

{{- $set := dict "metrics-port" $component.ports.metrics "drain-timeout" $values.drainSeconds "mesh-token-file" "/secrets/mesh/mesh-token" -}}
{{- if $values.keys.meshTlsSecret -}}
  {{- $_ := merge $set (dict "mesh-cert" "/secrets/mesh-tls/tls.crt" "mesh-key" "/secrets/mesh-tls/tls.key" "mesh-ca" "/secrets/mesh-tls/ca.crt") -}}
{{- end -}}
{{- if eq $name "tokenizer" -}}
  {{- $_ := merge $set (dict "grpc-port" $component.ports.grpc "http-port" $component.ports.http "served-model-name" (include "kvbaton.servedNames" $root) "connection-age" 10) -}}
  {{- if $values.keys.tenantsSecret }}{{ $_ := set $set "api-keys" "/secrets/tenants/tenants.yaml" }}{{ end -}}
  {{- if and (include "kvbaton.workers" $root | fromJson).toZero (not (hasKey $component.values.settings "cold-start-timeout")) -}}
    {{- $_ := set $set "cold-start-timeout" (include "kvbaton.coldStartSeconds" $root) -}}
  {{- end -}}
{{- else -}}
  {{- $_ := set $set "port" $component.ports.grpc -}}
{{- end -}}
{{- range $flag, $target := dict "ttft-ms" $values.targets.ttftMs "tpot-ms" $values.targets.tpotMs -}}
  {{- if and $target (ne $name "kvstore") }}{{ $_ := set $set $flag $target }}{{ end -}}
{{- end -}}
{{- if has $name (list "tokenizer" "scaler") -}}
  {{- $_ := set $set "scheduler" (printf "k8s://%s-scheduler:50051" $release) -}}
{{- else if ne $name "kvstore" -}}
  {{- $_ := set $set "kvstore" (printf "k8s://%s-kvstore:50051" $release) -}}
{{- end -}}
{{- if eq $name "scaler" -}}
  {{- $_ := merge $set (dict "release" $release "tokenizer-metrics" (printf "k8s://%s-tokenizer:9090" $release)) (include "kvbaton.scalingSettings" $root | fromJson) -}}
  {{- with $component.ports.https }}{{ $_ := merge $set (dict "metrics-api-port" . "metrics-api-certs" "/certs") }}{{ end -}}
{{- else if $values.tracing.jaeger.enabled -}}
  {{- $_ := set $set "otlp-endpoint" (printf "http://%s-jaeger:4317" $release) -}}
{{- else if $values.tracing.otlpEndpoint -}}
  {{- $_ := set $set "otlp-endpoint" $values.tracing.otlpEndpoint -}}
{{- end -}}
{{- if eq $component.command "worker" }}{{ $_ := set $set "role" (keys $component.ranks | first) }}{{ end -}}
{{- if $isWorker -}}
  {{- /* With `auto`, a pod whose GPU does not work would serve from its CPU. */ -}}
  {{- $_ := set $set "device" (ternary "cuda" "cpu" (gt (int $component.values.gpu.count) 0)) -}}
  {{- with $values.worker.diskCache -}}
    {{- if .volume }}{{ $_ := merge $set (dict "disk-cache" "/disk-cache" "disk-cache-gib" .gib) }}{{ end -}}
  {{- end -}}
  {{- $shared := $values.worker.sharedCache -}}
  {{- with $shared.mooncake.enabled | ternary (printf "mooncake://%s-mooncake:50051" $release) $shared.url -}}
    {{- $_ := set $set "shared-cache" . -}}
  {{- end -}}
  {{- range $role, $sizes := $component.ranks -}}
    {{- range $size, $count := $sizes -}}
      {{- if gt (int $count) 1 }}{{ $_ := set $set (eq $component.command "pair" | ternary (printf "%s-%s" $role $size) $size) $count }}{{ end -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- if $hasModel -}}
  {{- $_ := set $set "model" (empty $values.model.volume | ternary $values.model.name (clean (printf "/model/%s" $values.model.path))) -}}
  {{- with $values.model.revision }}{{ $_ := set $set "revision" . }}{{ end -}}
{{- end -}}

- {name: KVBATON_HOST, value: "::"}
{{- range $settings := list $set $values.settings ($component.values.settings | default dict) (ternary $values.model.settings (dict) $hasModel) }}
{{- range $flag, $value := $settings }}
- name: KVBATON_{{ $flag | upper | replace "-" "_" }}
  value: {{ include "kvbaton.text" $value }}
{{- end }}
{{- end }}
{{- if eq $name "tokenizer" }}
{{ include "kvbaton.keyVariable" (list $root "api-key") }}
{{ include "kvbaton.keyVariable" (list $root "admin-key") }}
{{- end }}
{{- if eq $name "kvstore" }}
{{- if $values.records.urlSecret }}
- name: KVBATON_RECORDS
  valueFrom:
    secretKeyRef: {name: {{ quote $values.records.urlSecret }}, key: url}
{{- else if $values.records.valkey.enabled }}
{{ include "kvbaton.valkeyPassword" $root }}
- {name: KVBATON_RECORDS, value: "valkey://:$(VALKEY_PASSWORD)@{{ $release }}-valkey"}
{{- else }}
- {name: KVBATON_RECORDS, value: /records/records.sqlite}
{{- end }}
{{- end }}
{{- if $isWorker }}
- name: KVBATON_ID
  valueFrom:
    fieldRef: {fieldPath: metadata.name}
- name: KVBATON_ADVERTISE_HOST
  valueFrom:
    fieldRef: {fieldPath: status.podIP}
{{- if hasKey $component "nodeRank" }}
- name: GROUP_INDEX
  valueFrom:
    fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
- {name: KVBATON_NNODES, value: {{ int $component.values.nodes | quote }}}
- {name: KVBATON_NODE_RANK, value: {{ quote $component.nodeRank }}}
- {name: KVBATON_MASTER_ADDR, value: "{{ $release }}-{{ $name }}-$(GROUP_INDEX).{{ $release }}-{{ $name }}-nodes"}
{{- end }}
- {name: TRITON_CACHE_DIR, value: /cache/triton}
- {name: CUDA_CACHE_PATH, value: /cache/cuda}
{{- end }}
{{- if $hasModel }}
- {name: HOME, value: /tmp}
- {name: HF_HOME, value: /cache/huggingface}
- {name: HF_HUB_DISABLE_PROGRESS_BARS, value: "1"}
{{- with $values.model.tokenSecret }}
- name: HF_TOKEN
  valueFrom:
    secretKeyRef: {name: {{ quote . }}, key: token}
{{- end }}
{{- end }}
{{- end -}}
