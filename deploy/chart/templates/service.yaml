# It selects the ready routers of every revision, so an upgrade needs no switch.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-api
  labels: {{- include "hotstage.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector:
    app.kubernetes.io/instance: {{ .Release.Name }}
    app.kubernetes.io/component: router
  ports:
    - {name: http, port: {{ .Values.service.httpPort }}, targetPort: http}
    - {name: grpc, port: {{ .Values.service.grpcPort }}, targetPort: grpc, appProtocol: grpc}
