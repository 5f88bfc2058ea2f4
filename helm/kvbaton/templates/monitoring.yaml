{{- $release := include "kvbaton.name" . }}
{{- $ours := printf "namespace=%q,release=%q" .Release.Namespace $release }}
{{- if .Values.monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "kvbaton.metadata" (list . "" .Values.monitoring.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "kvbaton.selector" . | nindent 6 }}
  endpoints:
    {{- range eq (dig "pair" "command" "" (include "kvbaton.components" . | fromJson)) "pair" | ternary (list "metrics" "metrics-prefill") (list "metrics") }}
    - port: {{ . }}
      interval: 15s
      honorLabels: true {{- /* the scaler sets `release` itself */}}
      relabelings:
        - {targetLabel: release, replacement: {{ $release }}}
        - {targetLabel: component, sourceLabels: [__meta_kubernetes_service_label_app_kubernetes_io_component]}
    {{- end }}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "kvbaton.metadata" (list . "" .Values.monitoring.labels) | nindent 2 }}
spec:
  {{- $alerts := .Files.Get "files/alerts.yaml" | replace "OURS" $ours | fromYaml }}
  {{- $workers := include "kvbaton.workers" . | fromJson }}
  {{- range (first $alerts.groups).rules }}
    {{- if and $workers.toZero (eq .alert "KvbatonNoWorker") }}{{/* no fault, unless requests wait for too long */}}
      {{- $_ := set . "expr" (printf "%s unless on () sum(kvbaton_held_requests{%s}) == 0" .expr $ours) }}
      {{- $_ := set . "for" (printf "%ds" (int $workers.startup)) }}
    {{- end }}
  {{- end }}
  {{- toYaml $alerts | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
{{- $dashboard := .Files.Get "files/dashboard.yaml" | replace "OURS" $ours | fromYaml }}
{{- $_ := set $dashboard "title" (printf "kvbaton: %s/%s" .Release.Namespace $release) }}
{{- $_ := set $dashboard "uid" (printf "%s/%s" .Release.Namespace $release | sha256sum | trunc 16) }}
{{- range $index, $panel := $dashboard.panels }}
{{- $_ := merge $panel (dict "id" (add1 $index) "type" "timeseries" "datasource" (dict "type" "prometheus" "uid" "${datasource}")) }}
{{- $_ := set $panel "gridPos" (dict "w" 8 "h" 8 "x" (mul 8 (mod $index 3)) "y" (mul 8 (div $index 3))) }}
{{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "kvbaton.metadata" (list . "dashboard" (dict "grafana_dashboard" "1")) | nindent 2 }}
data:
  {{ .Release.Namespace }}-{{ $release }}.json: {{ toJson $dashboard | quote }}
{{- end }}
