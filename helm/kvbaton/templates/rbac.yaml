{{- $release := include "kvbaton.name" . }}
{{- /* All of them find replicas. Beyond that, a worker looks for its relief, and the scaler writes deletion costs. */}}
{{- $podVerbs := dict "tokenizer" "" "scheduler" "" "worker" "list" }}
{{- if ne .Values.autoscaling.mode "none" }}{{ $_ := set $podVerbs "scaler" "patch" }}{{ end }}
{{- range $name, $verb := $podVerbs }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "kvbaton.metadata" (list $ $name) | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "kvbaton.metadata" (list $ $name) | nindent 2 }}
rules:
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  {{- with $verb }}
  - {apiGroups: [""], resources: [pods], verbs: [{{ . }}]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "kvbaton.metadata" (list $ $name) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $release }}-{{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $release }}-{{ $name }}, namespace: {{ quote $.Release.Namespace }}}
{{- end }}
