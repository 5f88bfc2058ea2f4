{{- /*
A cluster has one external metrics API, and its releases share it. So the APIService is no object of this one: the
first scaler that finds it free makes it, and answers for every release.
*/}}
{{- if eq .Values.autoscaling.mode "builtin" }}
{{- $scaler := printf "%s-scaler" (include "kvbaton.name" .) }}
{{- $namespace := .Release.Namespace }}
{{- $api := "v1beta1.external.metrics.k8s.io" }}
{{- $unique := printf "%s:%s" $namespace $scaler }}

{{- with lookup "apiregistration.k8s.io/v1" "APIService" "" $api }}
{{- $owner := printf "%s/%s" (dig "spec" "service" "namespace" "" .) (dig "spec" "service" "name" "" .) }}
{{- if not (or (dig "metadata" "labels" "kvbaton/shared" "" .) (eq $owner (printf "%s/%s" $namespace $scaler))) }}
{{- fail (printf "a cluster can have only one APIService %s, and the Service %s provides it here. If that is an older kvbaton, upgrade it first. Otherwise set autoscaling.mode to adapter, keda or none." $api $owner) }}
{{- end }}
{{- end }}

{{- $service := dict "namespace" $namespace "name" $scaler "port" 10250 }}
{{- $spec := dict "group" "external.metrics.k8s.io" "version" "v1beta1" "groupPriorityMinimum" 100 "versionPriority" 100 "service" $service }}
{{- $role := dict "apiVersion" "rbac.authorization.k8s.io/v1" "kind" "ClusterRole" "name" $unique }}
{{- /* With the label of the instance, Argo CD would prune it. */}}
{{- $labels := merge (dict "app.kubernetes.io/name" "kvbaton" "kvbaton/shared" "true") .Values.commonLabels }}
{{- $metadata := dict "name" $api "labels" $labels "ownerReferences" (list $role) }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "kvbaton.metadata" (list . "metrics-api") | nindent 2 }}
data: {{- /* the scaler's first pod adds tls.crt and tls.key */}}
  apiservice.json: {{ dict "apiVersion" "apiregistration.k8s.io/v1" "kind" "APIService" "metadata" $metadata "spec" $spec | toJson | b64enc }}
{{- /* The scaler reads how to recognise the API server, and asks it what each caller may do. */}}
{{- $subjects := list (dict "kind" "ServiceAccount" "name" $scaler "namespace" $namespace) | toJson }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $unique }}
  namespace: kube-system
  labels:
    {{- include "kvbaton.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: extension-apiserver-authentication-reader}
subjects: {{ $subjects }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $unique }}
  labels:
    {{- include "kvbaton.labels" . | nindent 4 }}
rules:
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
  - {apiGroups: [apiregistration.k8s.io], resources: [apiservices], resourceNames: [{{ $api }}], verbs: [get, create, patch]}
  - {apiGroups: [rbac.authorization.k8s.io], resources: [clusterroles], resourceNames: [{{ quote $unique }}], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $unique }}
  labels:
    {{- include "kvbaton.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ quote $unique }}}
subjects: {{ $subjects }}
{{- end }}
