{{- if .Values.tracing.jaeger.enabled }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "kvbaton.metadata" (list . "jaeger") | nindent 2 }}
spec:
  replicas: 1
  selector:
    matchLabels:
      {{- include "kvbaton.selector" . | nindent 6 }}
      app.kubernetes.io/component: jaeger
  template:
    metadata:
      labels:
        {{- include "kvbaton.podLabels" (list . "jaeger") | nindent 8 }}
    spec:
      {{- include "kvbaton.podBasics" (list . dict) | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: jaeger
          image: {{ quote .Values.tracing.jaeger.image }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          env:
            - {name: JAEGER_LISTEN_HOST, value: 0.0.0.0} {{- /* to Go, any wildcard means both IPv4 and IPv6 */}}
          ports:
            - {name: otlp, containerPort: 4317}
            - {name: ui, containerPort: 16686}
          readinessProbe:
            httpGet: {path: /, port: ui}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            {{- toYaml .Values.tracing.jaeger.resources | nindent 12 }}
          {{- include "kvbaton.containerSecurity" list | nindent 10 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "kvbaton.metadata" (list . "jaeger") | nindent 2 }}
spec:
  selector:
    {{- include "kvbaton.selector" . | nindent 4 }}
    app.kubernetes.io/component: jaeger
  ports:
    - {name: otlp, port: 4317}
    - {name: ui, port: 16686}
{{- end }}
