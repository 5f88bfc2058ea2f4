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

{{/* Takes (list port seconds-to-start). A busy service answers late, and is not dead.
One that is dead cannot drain, so it does not get the pod's grace period. */}}
{{- define "kvbaton.probes" -}}
startupProbe:
  grpc: {port: {{ first . }}, service: liveness}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: {{ div (add1 (last .)) 2 }}
  terminationGracePeriodSeconds: 20
readinessProbe:
  grpc: {port: {{ first . }}}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: 2
livenessProbe:
  grpc: {port: {{ first . }}, service: liveness}
  periodSeconds: 10
  timeoutSeconds: 10
  failureThreshold: 3
  terminationGracePeriodSeconds: 20
{{- end -}}

{{/* Takes a worker's component. Its own `resources` win. */}}
{{- define "kvbaton.workerResources" -}}
{{- $own := .values -}}
{{- $memory := include "kvbaton.workerMemory" . | fromJson -}}
{{- $requests := dict "memory" (printf "%dMi" (int $memory.request)) -}}
{{- $limits := dict -}}
{{- with $memory.limit }}{{ $_ := set $limits "memory" (printf "%dMi" (int .)) }}{{ end -}}
{{- if $own.gpu.count }}{{ $_ := set $limits $own.gpu.resource $own.gpu.count }}{{ end -}}
{{- with $own.rdma.resource }}{{ $_ := set $limits . 1 }}{{ end -}}
{{- if hasKey $own.diskCache.volume "emptyDir" -}}
  {{- $_ := set $requests "ephemeral-storage" (printf "%sMi" (include "kvbaton.diskCacheMib" .)) -}}
{{- end -}}
{{- toYaml (mergeOverwrite (dict "requests" $requests "limits" $limits) ($own.resources | default dict)) -}}
{{- end -}}

{{/*
Takes `env`. setpriv must be the container's first program, or the capability is already lost. The C library takes
some variables away from such a program, the image's LD_LIBRARY_PATH too, so they go past it as arguments.
*/}}
{{- define "kvbaton.withIpcLock" -}}
{{- $command := list "setpriv-ipc-lock" "--inh-caps=+ipc_lock" "--ambient-caps=+ipc_lock" "env" "LD_LIBRARY_PATH=/usr/local/nvidia/lib64" -}}
{{- range . -}}
  {{- if regexMatch "^(LD_.*|MALLOC_.*|GCONV_PATH|GLIBC_TUNABLES|HOSTALIASES|LOCALDOMAIN|LOCPATH|NLSPATH|RES_OPTIONS|TMPDIR|TZDIR)$" .name -}}
    {{- $command = append $command (printf "%s=$(%s)" .name .name) -}}
  {{- end -}}
{{- end -}}
{{- concat $command (list "tini" "--" "kvbaton") | toJson -}}
{{- end -}}
