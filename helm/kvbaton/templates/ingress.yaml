{{- with .Values.ingress }}
{{- if .host }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "kvbaton.metadata" (list $ "") | nindent 2 }}
  {{- with .annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls:
    - {hosts: [{{ quote .host }}], secretName: {{ quote .tlsSecret }}}
  {{- end }}
  rules:
    - host: {{ quote .host }}
      http:
        paths:
          {{- range list "/v1" "/tokenize" "/detokenize" "/health" }}
          - path: {{ . }}
            pathType: Prefix
            backend:
              service: {name: {{ include "kvbaton.name" $ }}, port: {name: http}}
          {{- end }}
{{- end }}
{{- end }}
