{{- if eq .Values.autoscaling.mode "builtin" }}
{{- $scaler := printf "%s-scaler" (include "kvbaton.name" .) }}
{{- $namespace := .Release.Namespace }}
{{- $api := "v1beta1.external.metrics.k8s.io" }}
{{- $unique := printf "%s:%s" $namespace $scaler }}
{{- /* Every cluster has this APIService. Under `helm template` and Argo CD, `lookup` finds nothing at all. */}}
{{- $seesCluster := lookup "apiregistration.k8s.io/v1" "APIService" "" "v1." }}

{{- with lookup "apiregistration.k8s.io/v1" "APIService" "" $api }}
{{- $owner := printf "%s/%s" (dig "spec" "service" "namespace" "" .) (dig "spec" "service" "name" "" .) }}
{{- if ne $owner (printf "%s/%s" $namespace $scaler) }}
{{- fail (printf "a cluster can have only one APIService %s, and the Service %s provides it here. Set autoscaling.mode to adapter, keda or none." $api $owner) }}
{{- end }}
{{- end }}

{{- $certs := (lookup "v1" "Secret" $namespace $scaler).data }}
{{- if not $certs }}
{{- $authority := genCA $scaler 3650 }}
{{- $pair := genSignedCert $scaler nil (list (printf "%s.%s.svc" $scaler $namespace)) 3650 $authority }}
{{- $certs = dict "ca.crt" (b64enc $authority.Cert) "tls.crt" (b64enc $pair.Cert) "tls.key" (b64enc $pair.Key) }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "kvbaton.metadata" (list . "scaler") | nindent 2 }}
type: kubernetes.io/tls
data:
  {{- toYaml $certs | nindent 2 }}
{{- $service := dict "namespace" $namespace "name" $scaler "port" 10250 }}
{{- $spec := dict "group" "external.metrics.k8s.io" "version" "v1beta1" "groupPriorityMinimum" 100 "versionPriority" 100 "service" $service }}
---
{{- if $seesCluster }}
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata:
  name: {{ $api }}
  labels:
    {{- include "kvbaton.labels" . | nindent 4 }}
spec:
  {{- set $spec "caBundle" (get $certs "ca.crt") | toYaml | nindent 2 }}
{{- else }}
{{- /* The APIService may be another's, and applying ours would replace it. The scaler makes it, if it is free. */}}
{{- $role := dict "apiVersion" "rbac.authorization.k8s.io/v1" "kind" "ClusterRole" "name" $unique }}
{{- $metadata := dict "name" $api "ownerReferences" (list $role) }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "kvbaton.metadata" (list . "scaler") | nindent 2 }}
data:
  apiservice.json: {{ dict "apiVersion" "apiregistration.k8s.io/v1" "kind" "APIService" "metadata" $metadata "spec" $spec | toJson | quote }}
{{- end }}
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
  {{- if not $seesCluster }}
  - {apiGroups: [apiregistration.k8s.io], resources: [apiservices], resourceNames: [{{ $api }}], verbs: [get, create, patch]}
  - {apiGroups: [rbac.authorization.k8s.io], resources: [clusterroles], resourceNames: [{{ quote $unique }}], verbs: [get]}
  {{- end }}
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
