{{/* What every pod of the release has in its spec. */}}
{{- define "kvbaton.podBasics" -}}
enableServiceLinks: false {{- /* or a Service named kvbaton would set KVBATON_PORT */}}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- end -}}

{{/* Takes the capabilities to add. */}}
{{- define "kvbaton.containerSecurity" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
    {{- with . }}
    add: {{ toJson . }}
    {{- end }}
{{- end -}}

{{/* Takes (list port-that-starts-last port seconds-to-start). A busy service answers late, and is not dead. */}}
{{- define "kvbaton.probes" -}}
startupProbe:
  grpc: {port: {{ index . 0 }}, service: liveness}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: {{ div (add1 (index . 2)) 2 }}
readinessProbe:
  grpc: {port: {{ index . 1 }}}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: 2
livenessProbe:
  grpc: {port: {{ index . 1 }}, service: liveness}
  periodSeconds: 10
  timeoutSeconds: 10
  failureThreshold: 3
{{- end -}}

{{/* Takes a worker's values. */}}
{{- define "kvbaton.workerResources" -}}
{{- $limits := dict -}}
{{- if .gpu.count }}{{ $_ := set $limits .gpu.resource .gpu.count }}{{ end -}}
{{- with .rdma.resource }}{{ $_ := set $limits . 1 }}{{ end -}}
{{- toYaml (mergeOverwrite (deepCopy .resources) (dict "limits" $limits)) -}}
{{- end -}}
