{{- /*
A hook makes the keys in the cluster, so that no render has any in it. Their Secret is no part of the release: an
upgrade, a rollback or a sync never changes a key.
*/}}
{{- if not .Values.keys.existingSecret }}
{{- $name := include "kvbaton.keys" . }}
{{- $metadata := include "kvbaton.metadata" (list . "keys") | fromYaml }}
{{- $hook := dict "helm.sh/hook" "pre-install,pre-upgrade" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
{{- $early := merge (dict "annotations" (merge (dict "helm.sh/hook-weight" "-1") $hook)) $metadata }}
{{- /* An earlier chart had this Secret among its objects, so it would be deleted as one that has left the release. */}}
{{- $kept := dict
  "helm.sh/resource-policy" "keep"
  "argocd.argoproj.io/sync-options" "Delete=false,Prune=false"
  "argocd.argoproj.io/compare-options" "IgnoreExtraneous"
}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- toYaml $early | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- toYaml $early | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ $name }}], verbs: [get, create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- toYaml $early | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }}}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- merge (dict "annotations" $hook) $metadata | toYaml | nindent 2 }}
spec:
  backoffLimit: 2
  ttlSecondsAfterFinished: 300 {{- /* for tools that apply a hook like any other object, since a Job cannot be changed */}}
  template:
    metadata:
      labels: {{- /* a Job with a sidecar never ends */}}
        {{- include "kvbaton.podLabels" (list . "" (dict "sidecar.istio.io/inject" "false")) | nindent 8 }}
      annotations: {linkerd.io/inject: disabled}
    spec:
      {{- include "kvbaton.podBasics" (list . (pick .Values.tokenizer "nodeSelector" "tolerations")) | nindent 6 }}
      serviceAccountName: {{ $name }}
      restartPolicy: Never
      containers:
        - name: keys
          {{- include "kvbaton.image" (list . "services") | nindent 10 }}
          command: [python, -m, kvbaton.kube.credentials, keys]
          args:
            - {{ merge (dict "annotations" $kept) $metadata | toJson | quote }}
          resources:
            requests: {cpu: 50m, memory: 128Mi}
            limits: {cpu: 1, memory: 512Mi}
          {{- include "kvbaton.containerSecurity" list | nindent 10 }}
          terminationMessagePolicy: FallbackToLogsOnError
{{- end }}
