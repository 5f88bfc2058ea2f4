{{- /*
Workers across nodes. Each node rank has a StatefulSet, and the pods with the same ordinal are one worker. The sets
roll side by side, since a pod is ready only with its whole group. The autoscaler sizes the leaders' set, and the
scaler copies that size to the others.
*/}}
{{- $release := include "kvbaton.name" . }}
{{- range $name, $component := include "kvbaton.components" . | fromJson }}
{{- if eq $component.kind "StatefulSet" }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "kvbaton.metadata" (list $ (printf "%s-nodes" $name)) | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true {{- /* a leader is not ready until the others have found it */}}
  selector:
    {{- include "kvbaton.selector" $ | nindent 4 }}
    app.kubernetes.io/component: {{ $name }}
{{- range $rank := until (int $component.values.nodes) }}
{{- $labels := dict "app.kubernetes.io/component" $name "kvbaton/node-rank" (toString $rank) }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- $suffix := eq $rank 0 | ternary $name (printf "%s-n%d" $name $rank) }}
  {{- include "kvbaton.metadata" (list $ $suffix $labels (dict "kvbaton/workers-of" $release)) | nindent 2 }}
spec:
  {{- if eq $.Values.autoscaling.mode "none" }}
  replicas: {{ int $component.values.replicas }}
  {{- end }}
  serviceName: {{ $release }}-{{ $name }}-nodes
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "kvbaton.selector" $ | nindent 6 }}
      {{- toYaml $labels | nindent 6 }}
  template:
    {{- include "kvbaton.servicePod" (list $ $name (set $component "nodeRank" $rank)) | nindent 4 }}
{{- end }}
{{- end }}
{{- end }}
