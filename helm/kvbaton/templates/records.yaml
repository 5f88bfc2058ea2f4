{{- $records := .Values.records }}
{{- $release := include "kvbaton.name" . }}
{{- if not (or $records.urlSecret $records.volume) }}
{{- $kept := lookup "v1" "PersistentVolumeClaim" .Release.Namespace (printf "%s-records" $release) }}
{{- if not (or $kept $records.claim.storageClass) }}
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
spec:
  accessModes: [ReadWriteOnce]
  {{- with $records.claim.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote $records.claim.size }}}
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
        {{- include "kvbaton.selector" . | nindent 8 }}
        app.kubernetes.io/component: valkey
    spec:
      {{- include "kvbaton.podBasics" . | nindent 6 }}
      automountServiceAccountToken: false
      {{- range $field, $value := pick .Values.kvstore "nodeSelector" "tolerations" }}
      {{ $field }}: {{ toJson $value }}
      {{- end }}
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
