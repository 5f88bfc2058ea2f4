{{/* Takes a Kubernetes quantity, and gives it in whole MiB, rounded up. */}}
{{- define "kvbaton.mib" -}}
{{- $number := regexFind "^[0-9.]+([eE][-+]?[0-9]+)?" (toString .) -}}
{{- $units := dict "" 1 "m" 0.001 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 -}}
{{- $unit := get $units (trimPrefix $number (toString .)) -}}
{{- if not (and $number $unit) }}{{ fail (printf "%v is not a size, such as 64Gi" .) }}{{ end -}}
{{- divf (mulf $number $unit) 1048576 | ceil | int64 -}}
{{- end -}}

{{/*
Takes a worker's component, and gives its pod's memory in MiB:
  limit    0 for none
  needed   the least for its processes and its part of the host-cache-gib of its workers
  request  if the values have none. A default host cache takes at most half of the limit.
*/}}
{{- define "kvbaton.workerMemory" -}}
{{- $own := .values -}}
{{- $needed := 0 -}}
{{- range .ranks -}}
  {{- $processes := mul (div (mul .tp .pp .dp) $own.nodes) (empty $own.gpu.count | ternary 1024 4096) -}}
  {{- $needed = add $needed $processes (get $own.settings "host-cache-gib" | default (get $own.settings "swap-gib") | default 0 | mulf (divf 1024 $own.nodes) | ceil) -}}
{{- end -}}
{{- $limit := dig "resources" "limits" "memory" 0 $own | include "kvbaton.mib" | int64 -}}
{{- if and $own.gpu.count (not $limit) -}}
  {{- $asked := dig "resources" "requests" "memory" 0 $own | include "kvbaton.mib" -}}
  {{- $limit = max $asked (mul $own.gpu.count (include "kvbaton.mib" $own.memoryPerGpu)) -}}
{{- end -}}
{{- $request := max 8192 $needed (div $limit 2) -}}
{{- dict "limit" $limit "needed" $needed "request" (min $request ($limit | default $request)) | toJson -}}
{{- end -}}

{{/* Takes a worker's component: the MiB that its pod's disk caches can take, with their indexes. */}}
{{- define "kvbaton.diskCacheMib" -}}
{{- mul (len .ranks) (add 256 (mulf .values.diskCache.gib 1024 | ceil)) -}}
{{- end -}}

{{/* Takes a worker's component. An emptyDir without a size gets the one that it needs. */}}
{{- define "kvbaton.diskCacheVolume" -}}
{{- $volume := deepCopy .values.diskCache.volume -}}
{{- if hasKey $volume "emptyDir" -}}
  {{- $_ := merge $volume.emptyDir (dict "sizeLimit" (printf "%sMi" (include "kvbaton.diskCacheMib" .))) -}}
{{- end -}}
{{- toJson $volume -}}
{{- end -}}

{{/* Takes a worker's component, and fails if its caches do not fit its pod. */}}
{{- define "kvbaton.checkCaches" -}}
{{- $own := .values -}}
{{- $memory := include "kvbaton.workerMemory" . | fromJson -}}
{{- $cache := get $own.settings "host-cache-gib" -}}
{{- if and $cache $memory.limit (gt $memory.needed $memory.limit) -}}
  {{- fail (printf "host-cache-gib %v needs %dMi in a pod of %s, whose memory limit is %dMi; raise worker.memoryPerGpu or resources.limits.memory" $cache (int $memory.needed) (keys .ranks | sortAlpha | join " and ") (int $memory.limit)) -}}
{{- end -}}
{{- $stored := or $own.diskCache.volume $own.sharedCache.url $own.sharedCache.mooncake.enabled -}}
{{- if and $stored (or (eq (toString $cache) "0") (eq (toString (get $own.settings "prefix-cache")) "false")) -}}
  {{- fail "worker.diskCache and worker.sharedCache need prefix-cache, and a host-cache-gib above 0" -}}
{{- end -}}
{{- with (include "kvbaton.diskCacheVolume" . | fromJson).emptyDir -}}
  {{- $needed := include "kvbaton.diskCacheMib" $ -}}
  {{- if .medium -}}
    {{- fail "worker.diskCache.volume is in memory; give that memory to the host cache" -}}
  {{- else if lt (include "kvbaton.mib" .sizeLimit | int64) (int64 $needed) -}}
    {{- fail (printf "worker.diskCache.gib needs a sizeLimit of %sMi, or the pod would be evicted; lower it, or leave sizeLimit out" $needed) -}}
  {{- end -}}
{{- end -}}
{{- end -}}
