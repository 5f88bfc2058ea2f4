{{- $release := include "kvbaton.name" . }}
{{- $gateway := .Values.gateway }}
{{- $picker := $gateway.endpointPicker }}
{{- if $gateway.parentRefs }}
{{- $names := concat (include "kvbaton.servedNames" . | splitList ",") $gateway.adapters | uniq }}
{{- if gt (len $names) 63 }}{{ fail "model.servedNames and gateway.adapters have more than the 63 names that a route can match" }}{{ end }}
---
{{- /* The CRDs' defaults are written out, or Argo CD would report a difference. */}}
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "kvbaton.metadata" (list . "") | nindent 2 }}
spec:
  parentRefs:
    {{- range $gateway.parentRefs }}
    - {{ merge (deepCopy .) (dict "group" "gateway.networking.k8s.io" "kind" "Gateway") | toJson }}
    {{- end }}
  {{- with $gateway.hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    - matches:
        {{- range $names }}
        - path: {type: PathPrefix, value: /}
          headers:
            - {type: Exact, name: {{ quote $gateway.modelHeader }}, value: {{ quote . }}}
        {{- end }}
        {{- if $gateway.catchAll }}
        - path: {type: PathPrefix, value: /}
        {{- end }}
      backendRefs:
        {{- if $picker.service }}
        - {group: inference.networking.k8s.io, kind: InferencePool, name: {{ quote $release }}, weight: 1}
        {{- else }}
        - {group: "", kind: Service, name: {{ quote $release }}, port: 8000, weight: 1}
        {{- end }}
      {{- with $gateway.timeout }}
      timeouts: {request: {{ . }}}
      {{- end }}
{{- end }}
{{- if $picker.service }}
---
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  {{- include "kvbaton.metadata" (list . "") | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "kvbaton.selector" . | nindent 6 }}
      app.kubernetes.io/component: tokenizer
  targetPorts:
    - number: 8000 {{- /* each port here would get requests, so the metrics port is not one */}}
  endpointPickerRef:
    group: ""
    kind: Service
    name: {{ quote $picker.service }}
    port: {number: {{ int $picker.port }}}
    failureMode: FailOpen {{- /* any API server can serve any request */}}
{{- end }}
