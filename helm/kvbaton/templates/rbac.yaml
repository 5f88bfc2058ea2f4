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
  {{- with mergeOverwrite (dict) $.Values.serviceAccount.annotations (dig "serviceAccount" "annotations" dict (index $.Values $name)) }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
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
  - {apiGroups: [apps], resources: [deployments, statefulsets], verbs: [list]}
  {{- if eq $.Values.autoscaling.mode "builtin" }}
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ $release }}-metrics-api], verbs: [get, patch]}
  {{- end }}
  {{- range $role, $component := include "kvbaton.components" $ | fromJson }}
  {{- if $component.ranks }}
  {{- $own := printf "%s-%s" $release $role }}
  {{- if ne $.Values.autoscaling.mode "keda" }}
  - {apiGroups: [apps], resources: [{{ lower $component.kind }}s/scale], resourceNames: [{{ $own }}], verbs: [get, update]}
  {{- end }}
  {{- range untilStep 1 (int $component.values.nodes) 1 }}
  - {apiGroups: [apps], resources: [statefulsets/scale], resourceNames: [{{ $own }}-n{{ . }}], verbs: [patch]}
  {{- end }}
  {{- if and (eq $component.kind "Deployment") (not $component.values.spareGpu) }}
  - {apiGroups: [apps], resources: [deployments], resourceNames: [{{ $own }}], verbs: [patch]}
  {{- end }}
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
