{{- $release := include "kvbaton.name" . }}
{{- $scaling := .Values.autoscaling }}
{{- range $name, $component := include "kvbaton.components" . | fromJson }}
{{- if and $component.signals (ne $scaling.mode "none") }}
{{- $least := int $component.values.replicas }}
{{- $most := int $component.values.maxReplicas }}
{{- $behavior := dict "scaleDown" (dict "stabilizationWindowSeconds" $scaling.scaleDownSeconds) }}
---
{{- if eq $scaling.mode "keda" }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "kvbaton.metadata" (list $ $name) | nindent 2 }}
spec:
  scaleTargetRef: {kind: {{ $component.kind }}, name: {{ $release }}-{{ $name }}}
  minReplicaCount: {{ $least }}
  maxReplicaCount: {{ $most }}
  {{- $signals := $component.signals }}
  {{- if not $least }}
  pollingInterval: 5
  cooldownPeriod: {{ int $scaling.idleSeconds }}
  {{- $signals = merge (dict "kvbaton_demand_active" 1) $signals }}
  {{- end }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior: {{ toJson $behavior }}
  triggers:
    {{- range $signal, $target := $signals }}
    - type: prometheus
      metadata:
        serverAddress: {{ quote $scaling.prometheusUrl }}
        query: max({{ $signal }}{namespace="{{ $.Release.Namespace }}",release="{{ $release }}"})
        threshold: {{ int $target | quote }}
        ignoreNullValues: "false" {{- /* a missing signal is not a zero */}}
    {{- end }}
{{- else }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "kvbaton.metadata" (list $ $name) | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: {{ $component.kind }}, name: {{ $release }}-{{ $name }}}
  minReplicas: {{ max 1 $least }} {{- /* the scaler takes the step to zero and back */}}
  maxReplicas: {{ $most }}
  behavior: {{ toJson $behavior }}
  metrics:
    {{- range $signal, $target := $component.signals }}
    - type: External
      external:
        metric:
          name: {{ $signal }}
          selector:
            matchLabels: {release: {{ quote $release }}}
        target: {type: AverageValue, averageValue: {{ int $target | quote }}}
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
