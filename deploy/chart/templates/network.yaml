{{- $policy := .Values.networkPolicy -}}
{{- if $policy.enabled -}}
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
    - from:  # KubeRay's Helm chart gives the operator both labels, and its kustomize files the second.
        {{- range list "name" "component" }}
        - namespaceSelector: {{ include "hotstage.namespaceSelector" $policy.operatorNamespace }}
          podSelector:
            matchLabels: {app.kubernetes.io/{{ . }}: kuberay-operator}
        {{- end }}
      ports: [{port: 8265}]  # It asks for Ray's token too.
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
    - from: {{ toJson $policy.clients }}
      ports: [{port: 8000}, {port: 9000}]
    {{- /* /metrics shares the API's port. With no key to guard that, a label alone must not open it. */}}
    {{- if and .Values.podMonitor.enabled (or $policy.prometheusNamespace (not .Values.allowAnonymous)) }}
    - from:
        - namespaceSelector: {{ include "hotstage.namespaceSelector" $policy.prometheusNamespace }}
          podSelector:
            matchExpressions:
              - {key: app.kubernetes.io/name, operator: In, values: [prometheus, prometheus-agent]}
      ports: [{port: 8000}]
    {{- end }}
{{- end }}
