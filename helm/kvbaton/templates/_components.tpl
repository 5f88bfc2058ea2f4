{{/*
The release's services, as a map from component to:
  command  what `kvbaton` runs
  values   its block of the values
  ports    by name
  ranks    the sizes of its workers, by role
  signals  demand signals that scale it, with their targets
  kind     Deployment, or StatefulSet for workers across nodes
  rdma     whether its pods have an RDMA card
  env      and envFrom: those of the release, then of `worker`, then its own
*/}}
{{- define "kvbaton.components" -}}
{{- $targets := .Values.autoscaling.targets -}}
{{- $prefill := dict "kvbaton_demand_prompt_tokens" $targets.promptTokens -}}
{{- $decode := dict "kvbaton_demand_kv_percent" $targets.kvPercent "kvbaton_demand_waiting_requests" $targets.waitingRequests -}}
{{- $both := merge (dict) $prefill $decode -}}
{{- $hasTargets := or .Values.targets.ttftMs .Values.targets.tpotMs -}}
{{- if $hasTargets -}}
  {{- $prefill = dict "kvbaton_demand_prefill_workers" 1 -}}
  {{- $decode = dict "kvbaton_demand_decode_workers" 1 -}}
  {{- $both = dict "kvbaton_demand_workers" 1 -}}
{{- end -}}
{{- $ports := dict "grpc" 50051 "metrics" 9090 -}}

{{- $all := dict
  "tokenizer" (dict "command" "tokenizer" "values" .Values.tokenizer "ports" (merge (dict "http" 8000) $ports) "signals" (dict "kvbaton_demand_open_streams" $targets.openStreams))
  "scheduler" (dict "command" "scheduler" "values" .Values.scheduler "ports" $ports)
  "kvstore" (dict "command" "kvstore" "values" .Values.kvstore "ports" $ports)
-}}
{{- if ne .Values.autoscaling.mode "none" -}}
  {{- /* On GKE's private clusters, the API server may reach only this port of a pod, and 443. */ -}}
  {{- $own := ternary (dict "https" 10250) (dict) (eq .Values.autoscaling.mode "builtin") -}}
  {{- $_ := set $all "scaler" (dict "command" "scaler" "values" .Values.scaler "ports" (merge $own $ports)) -}}
{{- end -}}

{{- if eq .Values.layout "split" -}}
  {{- range $role, $signals := dict "prefill" $prefill "decode" $decode -}}
    {{- $values := mergeOverwrite (deepCopy $.Values.worker) (index $.Values $role) -}}
    {{- $_ := set $all $role (dict "command" "worker" "values" $values "ports" $ports "signals" $signals "ranks" (dict $role $values.ranks)) -}}
  {{- end -}}
{{- else if eq .Values.layout "pair" -}}
  {{- $ranks := dict -}}
  {{- range $role := list "prefill" "decode" -}}
    {{- $_ := set $ranks $role (mergeOverwrite (deepCopy $.Values.worker.ranks) ((index $.Values $role).ranks | default dict)) -}}
  {{- end -}}
  {{- $size := mul $ranks.decode.tp $ranks.decode.pp $ranks.decode.dp -}}
  {{- $sharesGpus := and (deepEqual $ranks.prefill $ranks.decode) (eq (int .Values.worker.gpu.count) (int $size)) -}}
  {{- if and $sharesGpus (eq (int $size) 1) -}}
    {{- /* Two processes would take turns on the GPU, each with its own copy of the weights. */ -}}
    {{- $_ := set $all "pair" (dict "command" "worker" "values" .Values.worker "ports" $ports "signals" $both "ranks" (dict "unified" $ranks.decode)) -}}
  {{- else -}}
    {{- if and $hasTargets (not $sharesGpus) }}{{ $both = dict "kvbaton_demand_workers" 2 }}{{ end -}}
    {{- $own := dict "grpc-prefill" 50052 "grpc-health" 50053 "metrics-prefill" 9091 -}}
    {{- $_ := set $all "pair" (dict "command" "pair" "values" .Values.worker "ports" (merge $own $ports) "signals" $both "ranks" $ranks) -}}
  {{- end -}}
{{- else -}}
  {{- $_ := set $all "unified" (dict "command" "worker" "values" .Values.worker "ports" $ports "signals" $both "ranks" (dict "unified" .Values.worker.ranks)) -}}
{{- end -}}

{{- range $name, $component := $all -}}
  {{- $own := $component.values -}}
  {{- $_ := set $component "kind" (gt (int $own.nodes) 1 | ternary "StatefulSet" "Deployment") -}}
  {{- with $own.rdma }}{{ $_ := set $component "rdma" (not (empty (or .enabled .resource .resources))) }}{{ end -}}
  {{- $levels := has $name (list "prefill" "decode") | ternary (list $.Values.worker (index $.Values $name)) (list $own) -}}
  {{- range $field := list "env" "envFrom" -}}
    {{- $joined := index $.Values $field -}}
    {{- range $levels }}{{ $joined = concat $joined (index . $field | default list) }}{{ end -}}
    {{- $_ := set $component $field ($joined | default list) -}}
  {{- end -}}
{{- end -}}
{{- toJson $all -}}
{{- end -}}

{{/*
The workers, summed up:
  names    of their Deployments, and as statefulset/NAME, of their leaders' StatefulSets
  roles    that their workers start with
  toZero   whether they scale to zero
  startup  the longest startupSeconds
*/}}
{{- define "kvbaton.workers" -}}
{{- $sum := dict "names" list "roles" list "toZero" false "startup" 0 -}}
{{- range $name, $component := include "kvbaton.components" . | fromJson -}}
  {{- if $component.ranks -}}
    {{- $_ := set $sum "names" (append $sum.names (printf "%s%s-%s" (eq $component.kind "Deployment" | ternary "" "statefulset/") (include "kvbaton.name" $) $name)) -}}
    {{- $_ := set $sum "roles" (concat $sum.roles (keys $component.ranks | sortAlpha)) -}}
    {{- $_ := set $sum "toZero" (or $sum.toZero (not $component.values.replicas)) -}}
    {{- $_ := set $sum "startup" (max $sum.startup $component.values.startupSeconds) -}}
  {{- end -}}
{{- end -}}
{{- toJson $sum -}}
{{- end -}}

{{/* How long a request is held for a worker that starts from zero. Its pod needs a node and its image first. */}}
{{- define "kvbaton.coldStartSeconds" -}}
{{- get .Values.tokenizer.settings "cold-start-timeout" | default (add (include "kvbaton.workers" . | fromJson).startup 120) | ceil | int -}}
{{- end -}}
