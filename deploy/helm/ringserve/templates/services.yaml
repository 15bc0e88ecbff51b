apiVersion: v1
kind: Service
metadata:
  name: {{ include "ringserve.name" . }}
  labels: {{- include "ringserve.labels" . | nindent 4 }}
spec:
  selector: {{- include "ringserve.selector" . | nindent 4 }}
  sessionAffinity: {{ .Values.service.sessionAffinity | default (empty .Values.peers.keySecret | ternary "ClientIP" "None") }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "ringserve.name" . }}-pods
  labels: {{- include "ringserve.labels" . | nindent 4 }}
    app.kubernetes.io/component: pods
spec:
  clusterIP: None
  # A replica that drains is not ready, but its peers and its streams' clients must still find it.
  publishNotReadyAddresses: true
  selector: {{- include "ringserve.selector" . | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
