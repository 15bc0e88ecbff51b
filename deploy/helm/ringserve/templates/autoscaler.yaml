{{- $scaling := .Values.autoscaling }}
{{- if $scaling.enabled }}
{{- if gt (int $scaling.minReplicas) (int $scaling.maxReplicas) }}
{{- fail "autoscaling.minReplicas is above autoscaling.maxReplicas" }}
{{- end }}
{{- if not ($scaling.targets | default dict | values | compact) }}
{{- fail "Keep one of autoscaling.targets; with none, Kubernetes would scale on CPU use" }}
{{- end }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ include "ringserve.name" . }}
  labels: {{- include "ringserve.labels" . | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: StatefulSet, name: {{ include "ringserve.name" . }}}
  minReplicas: {{ $scaling.minReplicas }}
  maxReplicas: {{ $scaling.maxReplicas }}
  metrics:
    {{- range $metric, $target := $scaling.targets }}
    {{- if $target }}
    - type: Pods
      pods:
        metric: {name: {{ $metric }}}
        target: {type: AverageValue, averageValue: {{ toJson $target | trimAll "\"" | quote }}}
    {{- end }}
    {{- end }}
  behavior:
    scaleDown:
      {{- if or .Values.peers.keySecret $scaling.scaleDownWithoutPeers }}
      # One pod at a time, so that the metrics count its streams on the others before the next goes.
      stabilizationWindowSeconds: 600
      policies:
        - {type: Pods, value: 1, periodSeconds: 300}
      {{- else }}
      selectPolicy: Disabled
      {{- end }}
{{- end }}
