{{- $release := include "kvbaton.name" . }}
{{- /* All of them find replicas. A worker looks for its relief, and the scaler writes deletion costs, tends rollouts and wakes workers. */}}
{{- $podVerbs := dict "tokenizer" "" "scheduler" "" "worker" "list" }}
{{- if ne .Values.autoscaling.mode "none" }}{{ $_ := set $podVerbs "scaler" "list, patch" }}{{ end }}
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
  {{- if eq $name "scaler" }}
  - {apiGroups: [apps], resources: [deployments], verbs: [list]}
  {{- if ne $.Values.autoscaling.mode "keda" }}
  - {apiGroups: [apps], resources: [deployments/scale], resourceNames: {{ toJson (include "kvbaton.workers" $ | fromJson).names }}, verbs: [get, update]}
  {{- end }}
  {{- range $role, $component := include "kvbaton.components" $ | fromJson }}
  {{- if and (hasKey $component.values "gpu") (not $component.values.spareGpu) }}
  - {apiGroups: [apps], resources: [deployments], resourceNames: [{{ $release }}-{{ $role }}], verbs: [patch]}
  {{- end }}
  {{- end }}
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
