{{- if .Values.networkPolicy.enabled }}
{{- $mooncake := .Values.worker.sharedCache.mooncake.enabled }}
{{- $mesh := dict "matchLabels" (include "kvbaton.selector" . | fromYaml) }}
{{- if $mooncake }}
  {{- $others := dict "key" "app.kubernetes.io/component" "operator" "NotIn" "values" (list "mooncake" "mooncake-store") }}
  {{- $_ := set $mesh "matchExpressions" (list $others) }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "kvbaton.metadata" (list . "mesh") | nindent 2 }}
spec:
  podSelector:
    {{- toYaml $mesh | nindent 4 }}
  policyTypes: [Ingress]
  ingress:
    {{- /* Every service may call every other. Any port, because UCX picks its own. It has no authentication, so this is what guards the pools. */}}
    - from:
        - podSelector:
            {{- toYaml $mesh | nindent 12 }}
        {{- range .Values.networkPolicy.hostWorkers }}
        - {{ toJson . }}
        {{- end }}
    - ports: [{port: 9090}, {port: 9091}]
      {{- with .Values.networkPolicy.monitors }}
      from: {{ toJson . }}
      {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "kvbaton.metadata" (list . "tokenizer") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "kvbaton.selector" . | nindent 6 }}
      app.kubernetes.io/component: tokenizer
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}, {port: 50051}]
      {{- with .Values.networkPolicy.clients }}
      from: {{ toJson . }}
      {{- end }}
{{- if eq .Values.autoscaling.mode "builtin" }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "kvbaton.metadata" (list . "scaler") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "kvbaton.selector" . | nindent 6 }}
      app.kubernetes.io/component: scaler
  policyTypes: [Ingress]
  ingress:
    {{- /* No selector matches the API server on every cluster. The port takes only its client certificate. */}}
    - ports: [{port: 10250}]
    {{- /* The scaler that is the cluster's metrics API reads this one's signals. */}}
    - ports: [{port: 9090}]
      from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/name: kvbaton, app.kubernetes.io/component: scaler}
{{- end }}
{{- range $name := $mooncake | ternary (list "mooncake" "mooncake-store") list }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "kvbaton.metadata" (list $ $name) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "kvbaton.selector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $name }}
  policyTypes: [Ingress]
  ingress:
    {{- /* Mooncake has no authentication. A store node picks its own ports. */}}
    - from:
        - podSelector:
            matchLabels:
              {{- include "kvbaton.selector" $ | nindent 14 }}
              kvbaton/workers-of: {{ include "kvbaton.name" $ | quote }}
        {{- range $.Values.networkPolicy.hostWorkers }}
        - {{ toJson . }}
        {{- end }}
      {{- if eq $name "mooncake" }}
        - podSelector:
            matchLabels:
              {{- include "kvbaton.selector" $ | nindent 14 }}
              app.kubernetes.io/component: mooncake-store
      ports: [{port: 50051}]
      {{- end }}
{{- end }}
{{- end }}
