{{/*
The release's Deployments, as a map from component to:
  command  what `kvbaton` runs
  values   its block of the values
  ports    by name
  ranks    the sizes of its workers, by role
  signals  demand signals that scale it, with their targets
*/}}
{{- define "kvbaton.components" -}}
{{- $targets := .Values.autoscaling.targets -}}
{{- $prefill := dict "kvbaton_demand_prompt_tokens" $targets.promptTokens -}}
{{- $decode := dict "kvbaton_demand_kv_percent" $targets.kvPercent "kvbaton_demand_waiting_requests" $targets.waitingRequests -}}
{{- $both := merge (dict) $prefill $decode -}}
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
  {{- $own := dict "grpc-prefill" 50052 "grpc-health" 50053 "metrics-prefill" 9091 -}}
  {{- $_ := set $all "pair" (dict "command" "pair" "values" .Values.worker "ports" (merge $own $ports) "signals" $both) -}}
  {{- $ranks := dict -}}
  {{- range $role := list "prefill" "decode" -}}
    {{- $_ := set $ranks $role (mergeOverwrite (deepCopy $.Values.worker.ranks) ((index $.Values $role).ranks | default dict)) -}}
  {{- end -}}
  {{- $_ := set $all.pair "ranks" $ranks -}}
{{- else -}}
  {{- $_ := set $all "unified" (dict "command" "worker" "values" .Values.worker "ports" $ports "signals" $both "ranks" (dict "unified" .Values.worker.ranks)) -}}
{{- end -}}
{{- toJson $all -}}
{{- end -}}
