{{/* Pods that differ in this may be unable to work together. The last worker with one value stays for its API servers. */}}
{{- define "kvbaton.modelLabel" -}}
{{- $model := omit .Values.model "tokenSecret" "servedNames" -}}
{{- list $model (include "kvbaton.image" (list . "worker")) (empty .Values.keys.meshTlsSecret) | toJson | sha256sum | trunc 16 -}}
{{- end -}}

{{/* Takes (list name component). Before SIGTERM, a tokenizer outlasts its clients' connections, and a worker waits to be relieved. */}}
{{- define "kvbaton.preStopSeconds" -}}
{{- (last .).values.startupSeconds | default (eq (first .) "tokenizer" | ternary 15 0) | int -}}
{{- end -}}

{{/* Takes (list $ name component): the pod template of a service. A worker across nodes has `nodeRank` in its component. */}}
{{- define "kvbaton.servicePod" -}}
{{- $root := index . 0 -}}
{{- $name := index . 1 -}}
{{- $component := index . 2 -}}
{{- $release := include "kvbaton.name" $root -}}
{{- $own := $component.values -}}
{{- $isWorker := hasKey $own "gpu" -}}
{{- $inGroup := hasKey $component "nodeRank" -}}
{{- $volumes := include "kvbaton.volumes" . | fromJson -}}
{{- $preStopSeconds := include "kvbaton.preStopSeconds" (rest .) | int -}}
{{- $labels := dict -}}
{{- $annotations := deepCopy ($own.podAnnotations | default dict) -}}
{{- if $isWorker -}}
  {{- $_ := set $labels "kvbaton/workers-of" $release -}}
  {{- with $own.rdma.networks }}{{ $_ := set $annotations "k8s.v1.cni.cncf.io/networks" . }}{{ end -}}
{{- end -}}
{{- if $inGroup }}{{ $_ := set $labels "kvbaton/node-rank" (toString $component.nodeRank) }}{{ end -}}
{{- if or $isWorker (eq $name "tokenizer") -}}
  {{- /* Only a leader counts as a worker, and the others must be replaced whenever it is. */ -}}
  {{- $_ := set (empty $component.nodeRank | ternary $labels $annotations) "kvbaton/model" (include "kvbaton.modelLabel" $root) -}}
{{- end -}}
metadata:
  labels:
    {{- include "kvbaton.podLabels" (list $root $name $own.podLabels $labels) | nindent 4 }}
  {{- with $annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- include "kvbaton.podBasics" (list $root $own) | nindent 2 }}
  {{- if eq $name "kvstore" }}
  automountServiceAccountToken: false
  {{- else }}
  serviceAccountName: {{ $release }}-{{ $isWorker | ternary "worker" $name }}
  {{- end }}
  terminationGracePeriodSeconds: {{ add $preStopSeconds $root.Values.drainSeconds 15 }}
  {{- range $field, $value := pick $own "runtimeClassName" "hostNetwork" "resourceClaims" }}
  {{- with $value }}
  {{ $field }}: {{ toJson . }}
  {{- end }}
  {{- end }}
  {{- if $own.hostNetwork }}
  dnsPolicy: ClusterFirstWithHostNet
  {{- end }}
  {{- with $root.Values.spreadOver }}
  topologySpreadConstraints:
    {{- range . }}
    - topologyKey: {{ quote . }}
      maxSkew: 1
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels:
          {{- include "kvbaton.selector" $root | nindent 10 }}
          app.kubernetes.io/component: {{ $name }}
    {{- end }}
  {{- end }}
  {{- $first := $own.initContainers | default list }}
  {{- if $component.ports.https }}{{ $first = append $first (include "kvbaton.certificateContainer" $root | fromYaml) }}{{ end }}
  {{- with $first }}
  initContainers:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  containers:
    - name: {{ $name }}
      {{- include "kvbaton.image" (list $root ($isWorker | ternary "worker" "services")) | nindent 6 }}
      {{- if $component.rdma }}
      command: {{ include "kvbaton.withIpcLock" $component.env }}
      {{- end }}
      args: [{{ $component.command }}]
      env:
        {{- include "kvbaton.lastOfEachName" (concat (include "kvbaton.env" . | fromYamlArray) $component.env) | nindent 8 }}
      {{- with $component.envFrom }}
      envFrom: {{ toJson . }}
      {{- end }}
      ports:
        {{- range $port, $number := $component.ports }}
        - {name: {{ $port }}, containerPort: {{ $number }}}
        {{- end }}
      {{- include "kvbaton.probes" $component | nindent 6 }}
      {{- if $isWorker }}
      lifecycle:
        preStop:
          exec:
            command:
              - sh
              - -c
              {{- /* Every pod of a group stays for as long as its leader does. */}}
              - exec python -m kvbaton.kube.relief "{{ $inGroup | ternary "${KVBATON_MASTER_ADDR%%.*}" "$KVBATON_ID" }}" "$0" "$1"
              - app.kubernetes.io/name=kvbaton,app.kubernetes.io/instance={{ $root.Release.Name }}
              - {{ quote $preStopSeconds }}
      {{- else if $preStopSeconds }}
      lifecycle:
        preStop:
          exec:
            command: [sleep, {{ quote $preStopSeconds }}]
      {{- end }}
      resources:
        {{- if $isWorker }}
        {{- include "kvbaton.workerResources" $component | nindent 8 }}
        {{- else }}
        {{- toYaml $own.resources | nindent 8 }}
        {{- end }}
      {{- include "kvbaton.containerSecurity" (empty $component.rdma | ternary (list) (list "IPC_LOCK")) | nindent 6 }}
      terminationMessagePolicy: FallbackToLogsOnError
      volumeMounts:
        {{- range $volume, $mount := $volumes }}
        - {name: {{ $volume }}, mountPath: {{ quote $mount.path }}{{ if not $mount.writable }}, readOnly: true{{ end }}}
        {{- end }}
    {{- with $own.extraContainers }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  volumes:
    {{- range $volume, $mount := $volumes }}
    - {{ merge (dict "name" $volume) $mount.volume | toJson }}
    {{- end }}
    {{- range $own.extraVolumes }}
    - {{ toJson . }}
    {{- end }}
{{- end -}}

{{/* Takes a list of variables. Server-side apply refuses a name that comes twice. */}}
{{- define "kvbaton.lastOfEachName" -}}
{{- $places := dict -}}
{{- range $place, $each := . }}{{ $_ := set $places $each.name $place }}{{ end -}}
{{- $kept := list -}}
{{- range $place, $each := . }}{{ if eq $place (get $places $each.name) }}{{ $kept = append $kept $each }}{{ end }}{{ end -}}
{{- toYaml $kept -}}
{{- end -}}

{{/* Gives the scaler the Secret of metrics-api.yaml, with a certificate that the first of its pods adds. */}}
{{- define "kvbaton.certificateContainer" -}}
{{- $release := include "kvbaton.name" . -}}
name: certificate
{{ include "kvbaton.image" (list . "services") }}
command: [python, -m, kvbaton.kube.credentials, certificate]
args: [{{ $release }}-metrics-api, {{ $release }}-scaler, /certs]
resources: {{ toJson .Values.scaler.resources }}
{{ include "kvbaton.containerSecurity" list }}
terminationMessagePolicy: FallbackToLogsOnError
volumeMounts:
  - {name: certs, mountPath: /certs}
{{- end -}}
