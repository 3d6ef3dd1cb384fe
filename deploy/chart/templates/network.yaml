{{- if .Values.networkPolicy.enabled -}}
# Ray's ports run code, so only the release's own pods and the operator reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-inside
  labels: {{- include "hotstage.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "hotstage.labels" . | nindent 6 }}
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "hotstage.labels" . | nindent 14 }}
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ .Values.networkPolicy.operatorNamespace }}}
          podSelector:
            matchLabels: {app.kubernetes.io/name: kuberay-operator}
      ports: [{port: 8265}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-api
  labels: {{- include "hotstage.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/instance: {{ .Release.Name }}
      app.kubernetes.io/component: router
  ingress:
    - from: {{ toJson .Values.networkPolicy.clients }}
      ports: [{port: 8000}, {port: 9000}]
{{- end }}
