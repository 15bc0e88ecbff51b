{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "ringserve.name" . }}
  labels: {{- include "ringserve.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "ringserve.selector" . | nindent 6 }}
  policyTypes: [Ingress, Egress]
  {{- $ownPods := dict "podSelector" (dict "matchLabels" (include "ringserve.selector" . | fromYaml)) }}
  {{- $from := .Values.networkPolicy.from | default list }}
  {{- if .Values.peers.keySecret }}
  {{- $from = append $from $ownPods }}
  egress:
    - to: [{{ toJson $ownPods }}]
      ports:
        - {port: 8000, protocol: TCP}
    {{- /* A rule with an empty `to` or `from` would allow everything. */}}
    {{- with .Values.networkPolicy.dns }}
    - to: {{ toJson . }}
      ports:
        - {port: 53, protocol: UDP}
        - {port: 53, protocol: TCP}
    {{- end }}
  {{- else }}
  egress: []
  {{- end }}
  {{- with $from }}
  ingress:
    - from: {{ toJson . }}
      ports:
        - {port: 8000, protocol: TCP}
  {{- end }}
{{- end }}
