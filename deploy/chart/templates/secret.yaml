{{- if not .Values.existingSecret }}
{{- if .Values.redis.external }}{{ fail "An external Redis needs existingSecret, with its password as redis_password." }}{{ end }}
{{- $earlier := (lookup "v1" "Secret" .Release.Namespace .Release.Name).data | default dict -}}
apiVersion: v1
kind: Secret
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "hotstage.labels" . | nindent 4 }}
data:
  {{- range list "api_key" "admin_key" "auth_token" "cluster_secret" "redis_password" }}
  {{ . }}: {{ get $earlier . | default (randAlphaNum 48 | b64enc) }}
  {{- end }}
{{- end }}
