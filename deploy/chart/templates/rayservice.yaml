{{- $used := list }}
{{- range $pool := list .Values.prefill .Values.decode }}
{{- if $pool.workers }}
{{- if not (hasKey $.Values.groups $pool.group) }}{{ fail (printf "A pool's group is %q. Describe it under groups." $pool.group) }}{{ end }}
{{- $used = append $used $pool.group | uniq }}
{{- end }}
{{- end }}
{{- if eq .Values.device "cuda" }}{{ range $used }}{{ include "hotstage.checkGpus" (dict "root" $ "name" .) }}{{ end }}{{ end }}
{{- $podsScale := false }}
{{- range $used }}{{ with get $.Values.groups . }}{{ if gt (int .maxPods) (int .pods) }}{{ $podsScale = true }}{{ end }}{{ end }}{{ end }}
{{- /* No token or KV goes through Ray's object store. */}}
{{- $objectStore := "100000000" -}}
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: {{ include "hotstage.name" . }}
  labels: {{- include "hotstage.labels" . | nindent 4 }}
spec:
  excludeHeadPodFromServeSvc: true
  # KubeRay moves over once the workers have loaded. They may take two more minutes for their
  # handshakes, and the new routers are ready only then.
  rayClusterDeletionDelaySeconds: 180
  # KubeRay's own Service selects every pod but the head. Only routers have a port of this name.
  serveService:
    spec:
      ports: [{name: serve, port: 8000, targetPort: http}]
  serveConfigV2: |
    proxy_location: Disabled
    applications:
      - name: hotstage
        import_path: hotstage.app:build
        route_prefix: null
        logging_config: {log_level: WARNING, enable_access_log: false}
        args: {{- include "hotstage.args" . | nindent 10 }}
  rayClusterConfig:
    rayVersion: {{ .Values.rayVersion | quote }}
    {{- if $podsScale }}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2}
    {{- end }}
    authOptions: {mode: token, secretName: {{ include "hotstage.secret" . }}}
    gcsFaultToleranceOptions:
      redisAddress: {{ if .Values.redis.tls }}rediss://{{ end }}{{ include "hotstage.redis" . }}
      redisPassword:
        valueFrom:
          secretKeyRef: {name: {{ include "hotstage.secret" . }}, key: redis_password}
    headGroupSpec:
      rayStartParams: {num-cpus: "0", object-store-memory: {{ quote $objectStore }}}
      template: {{- include "hotstage.pod" (dict "root" . "component" "head" "group" .Values.head) | nindent 8 }}
    workerGroupSpecs:
      - groupName: routers
        replicas: {{ .Values.routers.pods }}
        minReplicas: {{ .Values.routers.pods }}
        maxReplicas: {{ .Values.routers.pods }}
        labels: {hotstage-group: routers}
        rayStartParams: {object-store-memory: {{ quote $objectStore }}}
        template: {{- include "hotstage.pod" (dict "root" . "component" "router" "group" .Values.routers) | nindent 10 }}
      {{- range $name := $used }}
      {{- $group := get $.Values.groups $name }}
      - groupName: {{ $name }}
        replicas: {{ $group.pods }}
        minReplicas: {{ $group.pods }}
        maxReplicas: {{ max $group.pods ($group.maxPods | default 0) }}
        labels: {hotstage-group: {{ $name }}}
        rayStartParams: {object-store-memory: {{ quote $objectStore }}}
        template: {{- include "hotstage.pod" (dict "root" $ "component" "worker" "group" $group) | nindent 10 }}
      {{- end }}
