{{- if not .Values.redis.external -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-redis
  labels: {{- include "hotstage.labels" . | nindent 4 }}
spec:
  selector:
    app.kubernetes.io/instance: {{ .Release.Name }}
    app.kubernetes.io/component: redis
  ports: [{name: redis, port: 6379}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name }}-redis
  labels: {{- include "hotstage.labels" . | nindent 4 }}
spec:
  serviceName: {{ .Release.Name }}-redis
  selector:
    matchLabels:
      app.kubernetes.io/instance: {{ .Release.Name }}
      app.kubernetes.io/component: redis
  template:
    metadata:
      labels:
        {{- include "hotstage.labels" . | nindent 8 }}
        app.kubernetes.io/component: redis
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 999, fsGroup: 999}
      containers:
        - name: redis
          image: {{ .Values.redis.image }}
          # A job is accepted only once it is on disk, and is never evicted.
          args:
            - --requirepass
            - $(PASSWORD)
            - --appendonly
            - "yes"
            - --appendfsync
            - always
            - --maxmemory
            - {{ .Values.redis.maxMemory | toJson | trimAll "\"" | quote }}  # Also a number of bytes.
            - --maxmemory-policy
            - noeviction
          env: {{- include "hotstage.fromSecret" (dict "root" . "keys" (dict "PASSWORD" "redis_password")) | trim | nindent 12 }}
          ports: [{name: redis, containerPort: 6379}]
          readinessProbe: {tcpSocket: {port: redis}, periodSeconds: 2}
          resources:
            requests: {{ toJson .Values.redis.resources }}
            limits: {memory: {{ .Values.redis.resources.memory }}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: data, mountPath: /data}]
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.redis.storageClass }}
        storageClassName: {{ . }}
        {{- end }}
        resources:
          requests: {storage: {{ .Values.redis.size }}}
{{- end }}
