{{- /* Mistakes that span several values, which the schema could refuse but not explain. Renders nothing. */}}
{{- $values := .Values }}
{{- range $role := list "prefill" "decode" }}
  {{- if and (index $values $role) (ne $values.layout "split") }}
    {{- fail (printf "%s applies to layout split, and layout is %s; set these values under worker" $role $values.layout) }}
  {{- end }}
{{- end }}
{{- range $name, $component := include "kvbaton.components" . | fromJson }}
  {{- $own := $component.values }}
  {{- if and $component.signals (ne $values.autoscaling.mode "none") }}
    {{- if gt (int $own.replicas) (int $own.maxReplicas) }}
      {{- fail (printf "%s has replicas %d, above its maxReplicas %d" $name (int $own.replicas) (int $own.maxReplicas)) }}
    {{- end }}
  {{- end }}
  {{- if hasKey $own "gpu" }}
    {{- if and (gt (int $own.gpu.count) 1) (ne $name "pair") }}
      {{- fail (printf "%s has gpu.count 2, but a worker uses one GPU; only layout pair can use two" $name) }}
    {{- end }}
    {{- if and $own.rdma.resource (eq (toString $own.settings.transport) "grpc") }}
      {{- fail (printf "%s has rdma.resource, which its setting transport: grpc would leave unused" $name) }}
    {{- end }}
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
{{- if not $values.networkPolicy.enabled }}
  {{- range $field, $value := $values.networkPolicy }}
    {{- if $value }}{{ fail (printf "networkPolicy.%s needs networkPolicy.enabled" $field) }}{{ end }}
  {{- end }}
{{- end }}
{{- if and $values.monitoring.labels (not (or $values.monitoring.serviceMonitor $values.monitoring.alerts)) }}
  {{- fail "monitoring.labels needs monitoring.serviceMonitor or monitoring.alerts" }}
{{- end }}
