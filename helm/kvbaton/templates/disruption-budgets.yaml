{{- range $name, $_ := include "kvbaton.components" . | fromJson }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "kvbaton.metadata" (list $ $name) | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "kvbaton.selector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $name }}
{{- end }}
