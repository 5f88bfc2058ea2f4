{{- $records := .Values.records }}
{{- $release := include "kvbaton.name" . }}
{{- if not (or $records.urlSecret $records.volume) }}
{{- $kept := lookup "v1" "PersistentVolumeClaim" .Release.Namespace (printf "%s-records" $release) }}
{{- $class := $records.claim.storageClass }}
{{- $size := $records.claim.size }}
{{- if $kept }}
  {{- /* A claim can neither change its class nor shrink, so values that were left at their defaults follow it. */}}
  {{- $keptClass := $kept.spec.storageClassName | default "" }}
  {{- if and $class $keptClass (ne $class $keptClass) }}
    {{- fail (printf "records.claim.storageClass is %s, and the claim %s-records already exists with the class %s. Use that class, or delete the claim and lose its records." $class $release $keptClass) }}
  {{- end }}
  {{- /* Not a class that the cluster chose: a rollback to a revision without it could not take it out again. */}}
  {{- $class = $class | default (dig "metadata" "annotations" "kvbaton/storage-class" "" $kept) }}
  {{- if eq $size "1Gi" }}{{ $size = $kept.spec.resources.requests.storage }}{{ end }}
{{- else if not $class }}
  {{- /* Empty only where there is no cluster to ask. */}}
  {{- with lookup "storage.k8s.io/v1" "StorageClass" "" "" }}
    {{- $found := false }}
    {{- range .items }}
      {{- range $name, $value := .metadata.annotations }}
        {{- if and (hasSuffix "kubernetes.io/is-default-class" $name) (eq $value "true") }}{{ $found = true }}{{ end }}
      {{- end }}
    {{- end }}
    {{- if not $found }}
      {{- fail "the KV store needs a volume, and the cluster has no default StorageClass. Set records.claim.storageClass, records.volume or records.urlSecret. For a trial that loses sessions and adapters with the pod: --set-json 'records.volume.emptyDir={}'" }}
    {{- end }}
  {{- end }}
{{- end }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "kvbaton.metadata" (list . "records") | nindent 2 }}
  annotations: {{- /* The records outlive the release, and the next one of its name takes them over. */}}
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Delete=false,Prune=false
    {{- with $class }}
    kvbaton/storage-class: {{ quote . }}
    {{- end }}
spec:
  accessModes: [ReadWriteOnce]
  {{- with $class }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote $size }}}
{{- end }}
{{- if $records.valkey.enabled }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "kvbaton.metadata" (list . "valkey") | nindent 2 }}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "kvbaton.selector" . | nindent 6 }}
      app.kubernetes.io/component: valkey
  template:
    metadata:
      labels:
        {{- include "kvbaton.podLabels" (list . "valkey") | nindent 8 }}
    spec:
      {{- include "kvbaton.podBasics" (list . (pick .Values.kvstore "nodeSelector" "tolerations" "priorityClassName")) | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: valkey
          image: {{ quote $records.valkey.image }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [valkey-server]
          args: [--dir, /records, --requirepass, $(VALKEY_PASSWORD), --appendonly, "yes", --appendfsync, always, --save, ""]
          env:
            {{- include "kvbaton.valkeyPassword" . | nindent 12 }}
          ports:
            - {name: valkey, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: valkey}
            periodSeconds: 2
          resources:
            {{- toYaml $records.valkey.resources | nindent 12 }}
          {{- include "kvbaton.containerSecurity" list | nindent 10 }}
          volumeMounts:
            - {name: records, mountPath: /records}
      volumes:
        - {{ merge (dict "name" "records") (include "kvbaton.recordsVolume" . | fromJson) | toJson }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "kvbaton.metadata" (list . "valkey") | nindent 2 }}
spec:
  selector:
    {{- include "kvbaton.selector" . | nindent 4 }}
    app.kubernetes.io/component: valkey
  ports:
    - {name: valkey, port: 6379}
{{- end }}
