{{- if .Values.podDisruptionBudget.enabled }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "ringserve.name" . }}
  labels: {{- include "ringserve.labels" . | nindent 4 }}
spec:
  maxUnavailable: {{ toJson .Values.podDisruptionBudget.maxUnavailable }}
  selector:
    matchLabels: {{- include "ringserve.selector" . | nindent 6 }}
{{- end }}
