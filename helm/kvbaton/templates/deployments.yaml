{{- $release := include "kvbaton.name" . }}
{{- range $name, $component := include "kvbaton.components" . | fromJson }}
{{- $own := $component.values }}
{{- $isWorker := hasKey $own "gpu" }}
{{- $hasModel := or $isWorker (eq $name "tokenizer") }}
{{- $volumes := include "kvbaton.volumes" (list $ $name $component) | fromJson }}
{{- $makesWay := and $isWorker (not $own.spareGpu) }}
{{- $rdma := $own.rdma | default dict }}
{{- /* Before SIGTERM, a tokenizer outlasts its clients' connections, and a worker waits to be relieved. */}}
{{- $preStopSeconds := $isWorker | ternary (int $own.startupSeconds) (eq $name "tokenizer" | ternary 15 0) }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "kvbaton.metadata" (list $ $name) | nindent 2 }}
    app.kubernetes.io/component: {{ $name }}
    {{- if $makesWay }}{{/* the scaler takes such a rollout past pending pods */}}
    kvbaton/workers-of: {{ $release }}
    {{- end }}
spec:
  {{- if or (not $component.signals) (eq $.Values.autoscaling.mode "none") }}
  replicas: {{ int $own.replicas }}
  {{- end }}
  {{- if has $name (list "scheduler" "kvstore") }}
  minReadySeconds: 3 {{- /* for the other services to find a new replica before an old one goes */}}
  {{- end }}
  progressDeadlineSeconds: {{ add (mul 2 $preStopSeconds) $.Values.drainSeconds 600 }}
  strategy:
    {{- if $volumes.records }}{{/* the new pod may not have the volume while the old one does */}}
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
    metadata:
      labels:
        {{- include "kvbaton.selector" $ | nindent 8 }}
        app.kubernetes.io/component: {{ $name }}
        {{- if $isWorker }}
        kvbaton/workers-of: {{ $release }}
        {{- end }}
        {{- if $hasModel }}
        kvbaton/model: {{ omit $.Values.model "tokenSecret" | toJson | sha256sum | trunc 16 | quote }}
        {{- end }}
      {{- $annotations := deepCopy ($own.podAnnotations | default dict) }}
      {{- with $rdma.networks }}{{ $_ := set $annotations "k8s.v1.cni.cncf.io/networks" . }}{{ end }}
      {{- with $annotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "kvbaton.podBasics" $ | nindent 6 }}
      {{- if eq $name "kvstore" }}
      automountServiceAccountToken: false
      {{- else }}
      serviceAccountName: {{ $release }}-{{ $isWorker | ternary "worker" $name }}
      {{- end }}
      terminationGracePeriodSeconds: {{ add $preStopSeconds $.Values.drainSeconds 15 }}
      {{- range $field, $value := pick $own "nodeSelector" "tolerations" "affinity" "runtimeClassName" }}
      {{- with $value }}
      {{ $field }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      {{- with $.Values.spreadOver }}
      topologySpreadConstraints:
        {{- range . }}
        - topologyKey: {{ quote . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "kvbaton.selector" $ | nindent 14 }}
              app.kubernetes.io/component: {{ $name }}
        {{- end }}
      {{- end }}
      containers:
        - name: {{ $name }}
          {{- include "kvbaton.image" (list $ ($isWorker | ternary "worker" "services")) | nindent 10 }}
          {{- if $rdma.resource }}
          command: {{ include "kvbaton.withIpcLock" $.Values.env }}
          {{- end }}
          args: [{{ $component.command }}]
          env:
            {{- include "kvbaton.env" (list $ $name $component) | nindent 12 }}
          ports:
            {{- range $port, $number := $component.ports }}
            - {name: {{ $port }}, containerPort: {{ $number }}}
            {{- end }}
          {{- include "kvbaton.probes" (list (get $component.ports "grpc-health" | default $component.ports.grpc) ($own.startupSeconds | default 300)) | nindent 10 }}
          {{- if $isWorker }}
          lifecycle:
            preStop:
              exec:
                command:
                  - sh
                  - -c
                  - exec python -m kvbaton.kube.relief "$KVBATON_ID" "$0" "$1"
                  - app.kubernetes.io/name=kvbaton,app.kubernetes.io/instance={{ $.Release.Name }}
                  - {{ quote $preStopSeconds }}
          {{- else if $preStopSeconds }}
          lifecycle:
            preStop:
              exec:
                command: [sleep, {{ quote $preStopSeconds }}]
          {{- end }}
          resources:
            {{- if $isWorker }}
            {{- include "kvbaton.workerResources" $component | nindent 12 }}
            {{- else }}
            {{- toYaml $own.resources | nindent 12 }}
            {{- end }}
          {{- include "kvbaton.containerSecurity" (empty $rdma.resource | ternary (list) (list "IPC_LOCK")) | nindent 10 }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            {{- range $volume, $mount := $volumes }}
            - {name: {{ $volume }}, mountPath: {{ quote $mount.path }}{{ if not $mount.writable }}, readOnly: true{{ end }}}
            {{- end }}
      volumes:
        {{- range $volume, $mount := $volumes }}
        - {{ merge (dict "name" $volume) $mount.volume | toJson }}
        {{- end }}
{{- end }}
