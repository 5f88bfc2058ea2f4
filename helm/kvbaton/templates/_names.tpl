{{/* A Service's name starts with a letter, has no dot, and has 63 characters with the longest component's. */}}
{{- define "kvbaton.name" -}}
{{- $name := .Release.Name | replace "." "-" -}}
{{- if regexMatch "^[0-9]" $name }}{{ $name = printf "kvbaton-%s" $name }}{{ end -}}
{{- $name = ternary $name (printf "%s-kvbaton" $name) (contains "kvbaton" $name) | trunc 53 -}}
{{- .Values.fullnameOverride | default (regexReplaceAll "-+$" $name "") -}}
{{- end -}}

{{- define "kvbaton.selector" -}}
app.kubernetes.io/name: kvbaton
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "kvbaton.labels" -}}
{{- $usual := dict "app.kubernetes.io/version" .Chart.AppVersion "app.kubernetes.io/managed-by" .Release.Service -}}
{{- mergeOverwrite $usual .Values.commonLabels (include "kvbaton.selector" . | fromYaml) | toYaml -}}
{{- end -}}

{{/* Takes (list $ suffix), and then any maps of more labels: the metadata of a resource that is named after the release. */}}
{{- define "kvbaton.metadata" -}}
{{- $root := first . -}}
{{- $labels := include "kvbaton.labels" $root | fromYaml -}}
{{- range rest (rest .) }}{{ $labels = mergeOverwrite $labels . }}{{ end -}}
name: {{ list (include "kvbaton.name" $root) (index . 1) | compact | join "-" | quote }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- toYaml $labels | nindent 2 }}
{{- end -}}

{{/* Takes (list $ component), and then any maps of more labels: the labels of a pod. */}}
{{- define "kvbaton.podLabels" -}}
{{- $root := first . -}}
{{- $labels := mergeOverwrite (dict) $root.Values.commonLabels $root.Values.podLabels (include "kvbaton.selector" $root | fromYaml) -}}
{{- with index . 1 }}{{ $_ := set $labels "app.kubernetes.io/component" . }}{{ end -}}
{{- range rest (rest .) }}{{ $labels = mergeOverwrite $labels (. | default dict) }}{{ end -}}
{{- toYaml $labels -}}
{{- end -}}

{{/* Takes (list $ "services") or (list $ "worker"). A digest belongs to one repository. */}}
{{- define "kvbaton.image" -}}
{{- $root := first . -}}
{{- $image := $root.Values.image -}}
{{- $repository := $image.repository | default (printf "kvbaton-%s" (last .)) -}}
{{- $digest := $image.digest -}}
{{- if eq (last .) "worker" -}}
  {{- $own := $root.Values.worker.image -}}
  {{- $repository = $own.repository | default $repository -}}
  {{- if and $digest (not $own.digest) (ne $repository $image.repository) -}}
    {{- fail "image.digest is not that of the workers' image, which is another; set worker.image.digest too" -}}
  {{- end -}}
  {{- $digest = $own.digest | default $digest -}}
{{- end -}}
{{- $name := list (trimSuffix "/" $image.registry) $repository | compact | join "/" -}}
image: {{ empty $digest | ternary (printf "%s:%s" $name ($image.tag | default $root.Chart.AppVersion)) (printf "%s@%s" $name $digest) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
{{- end -}}

{{- define "kvbaton.keys" -}}
{{- .Values.keys.existingSecret | default (printf "%s-keys" (include "kvbaton.name" .)) -}}
{{- end -}}

{{/* The names that clients may ask for, with commas between. */}}
{{- define "kvbaton.servedNames" -}}
{{- .Values.model.servedNames | default (list .Values.model.name) | join "," -}}
{{- end -}}
