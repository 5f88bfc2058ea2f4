{{/* Takes (list $ values), with the pod's own block of the values: what every pod of the release has in its spec. */}}
{{- define "kvbaton.podBasics" -}}
{{- $values := (first .).Values -}}
{{- $own := last . -}}
enableServiceLinks: false {{- /* or a Service named kvbaton would set KVBATON_PORT */}}
{{- with $values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
securityContext: {{ mergeOverwrite (deepCopy $values.podSecurityContext) ($own.podSecurityContext | default dict) | toJson }}
{{- range $field := list "priorityClassName" "schedulerName" "nodeSelector" "tolerations" "affinity" }}
{{- with index $own $field | default (index $values $field) }}
{{ $field }}: {{ toJson . }}
{{- end }}
{{- end }}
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

{{/* Takes a component. A busy service answers late, and is not dead.
One that is dead cannot drain, so it does not get the pod's grace period. */}}
{{- define "kvbaton.probes" -}}
{{- /* A gRPC probe cannot use TLS, which the gRPC ports of the mesh may need. */ -}}
{{- $alive := "httpGet: {path: /livez, port: metrics}" -}}
{{- $ready := "httpGet: {path: /readyz, port: metrics}" -}}
{{- with get (dict "tokenizer" "grpc" "pair" "grpc-health") .command | get .ports -}}
  {{- $alive = printf "grpc: {port: %d, service: liveness}" (int .) -}}
  {{- $ready = printf "grpc: {port: %d}" (int .) -}}
{{- end -}}
startupProbe:
  {{ $alive }}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: {{ div (add1 (.values.startupSeconds | default 300)) 2 }}
  terminationGracePeriodSeconds: 20
readinessProbe:
  {{ $ready }}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: 2
livenessProbe:
  {{ $alive }}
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
{{- if and $own.gpu.count $own.gpu.resource }}{{ $_ := set $limits $own.gpu.resource $own.gpu.count }}{{ end -}}
{{- with $own.rdma.resource }}{{ $_ := set $limits . 1 }}{{ end -}}
{{- range $resource, $count := $own.rdma.resources }}{{ $_ := set $limits $resource $count }}{{ end -}}
{{- if hasKey $own.diskCache.volume "emptyDir" -}}
  {{- $_ := set $requests "ephemeral-storage" (printf "%sMi" (include "kvbaton.diskCacheMib" .)) -}}
{{- end -}}
{{- $all := mergeOverwrite (dict "requests" $requests "limits" $limits) ($own.resources | default dict) -}}
{{- range $own.resourceClaims }}{{ $_ := set $all "claims" (append ($all.claims | default list) (pick . "name")) }}{{ end -}}
{{- toYaml $all -}}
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
