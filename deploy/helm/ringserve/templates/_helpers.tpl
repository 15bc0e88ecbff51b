{{/* Short enough for the suffixes that a StatefulSet puts in labels. */}}
{{- define "ringserve.name" -}}
{{- ternary .Release.Name (printf "%s-ringserve" .Release.Name) (contains "ringserve" .Release.Name) | trunc 52 | trimSuffix "-" -}}
{{- end -}}

{{- define "ringserve.selector" -}}
app.kubernetes.io/name: ringserve
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "ringserve.labels" -}}
{{ include "ringserve.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{- define "ringserve.scheme" -}}
{{- if .Values.tlsSecret }}HTTPS{{ else }}HTTP{{ end -}}
{{- end -}}

{{/* The headless Service. Its name has the address of every pod, ready or not. */}}
{{- define "ringserve.podsHost" -}}
{{ include "ringserve.name" . }}-pods.{{ .Release.Namespace }}.svc
{{- end -}}
