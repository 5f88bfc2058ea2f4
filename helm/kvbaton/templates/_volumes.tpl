{{- define "kvbaton.recordsVolume" -}}
{{- $claim := dict "claimName" (printf "%s-records" (include "kvbaton.name" .)) -}}
{{- .Values.records.volume | default (dict "persistentVolumeClaim" $claim) | toJson -}}
{{- end -}}

{{/* Takes (list $ name component): a map from the name of each of its volumes to `path`, `volume` and `writable`. */}}
{{- define "kvbaton.volumes" -}}
{{- $root := index . 0 -}}
{{- $name := index . 1 -}}
{{- $component := index . 2 -}}
{{- $values := $root.Values -}}
{{- $isWorker := hasKey $component.values "gpu" -}}
{{- $empty := dict "emptyDir" dict -}}
{{- $all := dict "tmp" (dict "path" "/tmp" "volume" $empty "writable" true) -}}
{{- if or $isWorker (eq $name "tokenizer") -}}
  {{- $_ := set $all "cache" (dict "path" "/cache" "volume" ($values.cache | default $empty) "writable" true) -}}
  {{- with $values.model.volume }}{{ $_ := set $all "model" (dict "path" "/model" "volume" .) }}{{ end -}}
  {{- range $index, $mount := $values.mounts }}{{ $_ := set $all (printf "mount-%d" $index) $mount }}{{ end -}}
{{- end -}}
{{- if $isWorker -}}
  {{- $memory := dict "medium" "Memory" "sizeLimit" $component.values.sharedMemory -}}
  {{- $_ := set $all "shm" (dict "path" "/dev/shm" "volume" (dict "emptyDir" $memory) "writable" true) -}}
  {{- with include "kvbaton.diskCacheVolume" $component | fromJson -}}
    {{- $_ := set $all "disk-cache" (dict "path" "/disk-cache" "volume" . "writable" true) -}}
  {{- end -}}
{{- end -}}
{{- if $component.ports.https -}}
  {{- $_ := set $all "certs" (dict "path" "/certs" "volume" (dict "emptyDir" (dict "medium" "Memory"))) -}}
{{- end -}}
{{- /* Whole volumes, since the kubelet never updates a file that is mounted by subPath. */ -}}
{{- range $volume, $secret := dict
  "mesh" (list (include "kvbaton.keys" $root) "mesh-token")
  "mesh-tls" (list $values.keys.meshTlsSecret "tls.crt" "tls.key" "ca.crt")
  "tenants" (list (eq $name "tokenizer" | ternary $values.keys.tenantsSecret "") "tenants.yaml")
-}}
  {{- if first $secret -}}
    {{- $items := list -}}
    {{- range rest $secret }}{{ $items = append $items (dict "key" . "path" .) }}{{ end -}}
    {{- $source := dict "secret" (dict "secretName" (first $secret) "items" $items) -}}
    {{- $_ := set $all $volume (dict "path" (printf "/secrets/%s" $volume) "volume" $source) -}}
  {{- end -}}
{{- end -}}
{{- if and (eq $name "kvstore") $values.records.urlSecret -}}
  {{- $_ := set $all "certs" (dict "path" "/certs" "volume" (dict "secret" (dict "secretName" $values.records.urlSecret))) -}}
{{- else if and (eq $name "kvstore") (not $values.records.valkey.enabled) -}}
  {{- $_ := set $all "records" (dict "path" "/records" "volume" (include "kvbaton.recordsVolume" $root | fromJson) "writable" true) -}}
{{- end -}}
{{- toJson $all -}}
{{- end -}}

{{/* Takes (list volumes path): "writable" or "read-only" by the innermost volume that holds the path, or nothing. */}}
{{- define "kvbaton.access" -}}
{{- $path := printf "%s/" (clean (last .)) -}}
{{- $best := dict "path" "" -}}
{{- range first . -}}
  {{- if and (hasPrefix (printf "%s/" .path) $path) (gt (len .path) (len $best.path)) }}{{ $best = . }}{{ end -}}
{{- end -}}
{{- if $best.path }}{{ empty $best.writable | ternary "read-only" "writable" }}{{ end -}}
{{- end -}}
