{{- if .Values.podMonitor.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}
  labels:
    {{- include "hotstage.labels" . | nindent 4 }}
    {{- with .Values.podMonitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/instance: {{ .Release.Name }}
      app.kubernetes.io/component: router
  podMetricsEndpoints:
    - port: http
      interval: 15s
      authorization:  # Only the admin key is shown the routes that are kept for certain callers.
        credentials: {name: {{ include "hotstage.secret" . }}, key: admin_key}
      {{- if .Values.tlsSecret }}
      scheme: https
      tlsConfig: {insecureSkipVerify: true}  # The certificate names the Service, not the pod.
      {{- end }}
{{- end }}
