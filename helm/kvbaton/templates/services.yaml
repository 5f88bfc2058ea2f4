apiVersion: v1
kind: Service
metadata:
  {{- include "kvbaton.metadata" (list . "") | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  {{- with .Values.service.ipFamilyPolicy }}
  ipFamilyPolicy: {{ . }}
  {{- end }}
  selector:
    {{- include "kvbaton.selector" . | nindent 4 }}
    app.kubernetes.io/component: tokenizer
  ports:
    - {name: http, port: 8000, targetPort: http, appProtocol: http}
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: kubernetes.io/h2c}
{{- /* These list each component's pods: for the services themselves, for Prometheus, and for clients that spread calls. */}}
{{- range $name, $component := include "kvbaton.components" . | fromJson }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "kvbaton.metadata" (list $ $name (dict "app.kubernetes.io/component" $name)) | nindent 2 }}
spec:
  {{- if not $component.ports.https }}{{/* the API server needs a cluster IP to reach the metrics API */}}
  clusterIP: None
  {{- end }}
  selector:
    {{- include "kvbaton.selector" $ | nindent 4 }}
    app.kubernetes.io/component: {{ $name }}
    {{- if eq $component.kind "StatefulSet" }}
    kvbaton/node-rank: "0"
    {{- end }}
  ports:
    {{- range $port, $number := $component.ports }}
    - {name: {{ $port }}, port: {{ $number }}}
    {{- end }}
{{- end }}
