{{- /* KubeRay's pods have no scale subresource, so a budget must be a minAvailable number. */}}
{{- $workerPods := 0 }}
{{- range list .Values.prefill.group .Values.decode.group | uniq }}
{{- $workerPods = add $workerPods (get $.Values.groups . | default dict).pods }}
{{- end }}
{{- range $component, $pods := dict "router" .Values.routers.pods "worker" $workerPods }}
{{- if gt (int $pods) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $.Release.Name }}-{{ $component }}s
  labels: {{- include "hotstage.labels" $ | nindent 4 }}
spec:
  minAvailable: {{ sub $pods 1 }}
  selector:
    matchLabels:
      app.kubernetes.io/instance: {{ $.Release.Name }}
      app.kubernetes.io/component: {{ $component }}
{{- end }}
{{- end }}
