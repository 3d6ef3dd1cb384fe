apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-policy
  labels: {{- include "hotstage.labels" . | nindent 4 }}
data:
  policy.yaml: {{ printf "%s\n" (include "hotstage.policy" .) | quote }}
