{{- $own := .Values.worker.sharedCache.mooncake }}
{{- if $own.enabled }}
{{- $mib := mulf $own.stores.gib 1024 | ceil | int64 }}
{{- $memory := dict "memory" (printf "%dMi" (add $mib 512)) }}
{{- /* The master's health port also lists and removes objects, so no Service or NetworkPolicy opens it. */}}
{{- $master := dict
  "values" $own.master
  "resources" $own.master.resources
  "command" (list "mooncake_master" "--rpc_address=$(POD_IP)" "--rpc_port=50051" "--metrics_host=$(POD_IP)" "--metrics_port=9003")
  "probe" (dict "httpGet" (dict "path" "/health" "port" "health"))
  "ports" (dict "rpc" 50051 "health" 9003)
}}
{{- /* A store node's health port is IPv4 only, where the kubelet may be unable to reach it. */}}
{{- $askHealth := "import http.client as h, sys; c = h.HTTPConnection('127.0.0.1', sys.argv[1]); c.request('GET', '/health'); sys.exit(c.getresponse().status != 200)" }}
{{- $store := dict
  "values" $own.stores
  "resources" (merge (deepCopy $own.stores.resources) (dict "requests" $memory "limits" $memory))
  "command" (list "mooncake_client" "--host=$(POD_IP)" "--port=50052" "--metadata_server=P2PHANDSHAKE"
    (printf "--master_server_address=%s-mooncake:50051" (include "kvbaton.name" .))
    (printf "--global_segment_size=%dMB" $mib) "--enable_http_server" "--http_port=9300")
  "probe" (dict "exec" (dict "command" (list "python" "-c" $askHealth "9300")))
  "ports" (dict "health" 9300)
}}
{{- range $name, $part := dict "mooncake" $master "mooncake-store" $store }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "kvbaton.metadata" (list $ $name) | nindent 2 }}
spec:
  replicas: {{ $part.values.replicas | default 1 | int }}
  {{- if eq $name "mooncake" }}{{/* two masters behind one Service would each know some of the objects */}}
  strategy: {type: Recreate}
  {{- else }}{{/* a new pod starts empty, so there is no use in finding memory for it beside the old one */}}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  {{- end }}
  selector:
    matchLabels:
      {{- include "kvbaton.selector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $name }}
  template:
    metadata:
      labels:
        {{- include "kvbaton.podLabels" (list $ $name) | nindent 8 }}
    spec:
      {{- include "kvbaton.podBasics" (list $ $part.values) | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: {{ $name }}
          {{- include "kvbaton.image" (list $ "worker") | nindent 10 }}
          command: [tini, --, sh, -c, 'case $POD_IP in *:*) export MC_USE_IPV6=1; esac; exec "$0" "$@"']
          args: {{ toJson $part.command }}
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          ports:
            {{- range $port, $number := $part.ports }}
            - {name: {{ $port }}, containerPort: {{ $number }}}
            {{- end }}
          {{- range $kind, $failures := dict "startup" 60 "readiness" 2 "liveness" 12 }}
          {{ $kind }}Probe:
            {{- toYaml $part.probe | nindent 12 }}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: {{ $failures }}
          {{- end }}
          resources:
            {{- toYaml $part.resources | nindent 12 }}
          {{- include "kvbaton.containerSecurity" list | nindent 10 }}
          terminationMessagePolicy: FallbackToLogsOnError
{{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "kvbaton.metadata" (list . "mooncake") | nindent 2 }}
spec:
  selector:
    {{- include "kvbaton.selector" . | nindent 4 }}
    app.kubernetes.io/component: mooncake
  ports:
    - {name: rpc, port: 50051}
{{- end }}
