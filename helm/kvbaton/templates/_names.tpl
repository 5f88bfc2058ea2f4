{{/* A Service's name starts with a letter, has no dot, and has 63 characters with the longest component's. */}}
{{- define "kvbaton.name" -}}
{{- $name := .Release.Name | replace "." "-" -}}
{{- if regexMatch "^[0-9]" $name }}{{ $name = printf "kvbaton-%s" $name }}{{ end -}}
{{- $name = ternary $name (printf "%s-kvbaton" $name) (contains "kvbaton" $name) | trunc 53 -}}
{{- regexReplaceAll "-+$" $name "" -}}
{{- end -}}

{{- define "kvbaton.selector" -}}
app.kubernetes.io/name: kvbaton
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "kvbaton.labels" -}}
{{ include "kvbaton.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{/* Takes (list $ suffix): the metadata of a resource that is named after the release. */}}
{{- define "kvbaton.metadata" -}}
{{- $root := first . -}}
name: {{ list (include "kvbaton.name" $root) (last .) | compact | join "-" }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "kvbaton.labels" $root | nindent 2 }}
{{- end -}}

{{/* Takes (list $ "services") or (list $ "worker"). */}}
{{- define "kvbaton.image" -}}
{{- $root := first . -}}
{{- $name := printf "kvbaton-%s:%s" (last .) ($root.Values.image.tag | default $root.Chart.AppVersion) -}}
image: {{ list (trimSuffix "/" $root.Values.image.registry) $name | compact | join "/" | quote }}
imagePullPolicy: {{ $root.Values.image.pullPolicy }}
{{- end -}}

{{- define "kvbaton.keys" -}}
{{- .Values.keys.existingSecret | default (printf "%s-keys" (include "kvbaton.name" .)) -}}
{{- end -}}
