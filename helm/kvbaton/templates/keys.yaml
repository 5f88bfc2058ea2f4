{{- if not .Values.keys.existingSecret }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "kvbaton.keys" .)).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "kvbaton.metadata" (list . "keys") | nindent 2 }}
data:
  {{- range list "api-key" "admin-key" "mesh-token" "valkey-password" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 40 | b64enc) }}
  {{- end }}
{{- end }}
