{{- $workers := include "kvbaton.workers" . | fromJson -}}
apiVersion: v1
kind: Pod
metadata:
  {{- include "kvbaton.metadata" (list . "test" .Values.podLabels) | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation {{- /* it stays for `helm test --logs` */}}
spec:
  {{- include "kvbaton.podBasics" (list . (pick .Values.tokenizer "nodeSelector" "tolerations")) | nindent 2 }}
  automountServiceAccountToken: false
  restartPolicy: Never
  containers:
    - name: test
      {{- include "kvbaton.image" (list . "services") | nindent 6 }}
      command:
        - python
        - -c
        - {{ .Files.Get "files/handoff_test.py" | include "kvbaton.text" }}
        - "{{ include "kvbaton.name" . }}:50051"
        - {{ join "," $workers.roles }}
        - {{ get .Values.scheduler.settings "handoff" | default "auto" }}
        - {{ get .Values.scheduler.settings "local-prefill-tokens" | int | quote }}
        - {{ ternary (include "kvbaton.coldStartSeconds" .) 0 $workers.toZero | quote }}
        - {{ int $workers.startup | quote }}
      env:
        {{- include "kvbaton.keyVariable" (list . "api-key") | nindent 8 }}
        {{- include "kvbaton.keyVariable" (list . "admin-key") | nindent 8 }}
      resources:
        requests: {cpu: 10m, memory: 64Mi}
      {{- include "kvbaton.containerSecurity" list | nindent 6 }}
