{{- range $name, $component := include "kvbaton.components" . | fromJson }}
{{- if eq $component.kind "Deployment" }}
{{- $own := $component.values }}
{{- $makesWay := and (hasKey $own "gpu") (not $own.spareGpu) }}
{{- $labels := dict "app.kubernetes.io/component" $name }}
{{- if $makesWay }}{{/* the scaler takes such a rollout past pending pods */}}
  {{- $_ := set $labels "kvbaton/workers-of" (include "kvbaton.name" $) }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "kvbaton.metadata" (list $ $name $labels) | nindent 2 }}
spec:
  {{- if or (not $component.signals) (eq $.Values.autoscaling.mode "none") }}
  replicas: {{ int $own.replicas }}
  {{- end }}
  {{- if has $name (list "scheduler" "kvstore") }}
  minReadySeconds: 3 {{- /* for the other services to find a new replica before an old one goes */}}
  {{- end }}
  progressDeadlineSeconds: {{ add (mul 2 (include "kvbaton.preStopSeconds" (list $name $component))) $.Values.drainSeconds 600 }}
  strategy:
    {{- if (include "kvbaton.volumes" (list $ $name $component) | fromJson).records }}{{/* the new pod may not have the volume while the old one does */}}
    type: Recreate
    {{- else }}
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 25%
      maxUnavailable: {{ $makesWay | ternary 1 0 }}
    {{- end }}
  selector:
    matchLabels:
      {{- include "kvbaton.selector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $name }}
  template:
    {{- include "kvbaton.servicePod" (list $ $name $component) | nindent 4 }}
{{- end }}
{{- end }}
