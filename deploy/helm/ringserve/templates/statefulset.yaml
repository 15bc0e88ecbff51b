{{- if not .Values.model.volume }}
{{- fail "Set model.volume to the volume that holds the model, as in --set model.volume.persistentVolumeClaim.claimName=models" }}
{{- end }}
{{- if and .Values.peers.keySecret (not .Values.tlsSecret) }}
{{- fail (printf "peers.keySecret needs tlsSecret, with a certificate for %s" (include "ringserve.podsHost" .)) }}
{{- end }}
{{- $scheme := include "ringserve.scheme" . }}
# A stream lives in one replica's memory, so each replica has a stable name to come back to.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ include "ringserve.name" . }}
  labels: {{- include "ringserve.labels" . | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  {{- if .Values.peers.keySecret }}
  # DNS may keep a pod's old address for 30 s, and the next pod to drain must find the new one.
  minReadySeconds: 30
  {{- end }}
  serviceName: {{ include "ringserve.name" . }}-pods
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "ringserve.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "ringserve.labels" . | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.shutdownDelay .Values.shutdownTimeout 20 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
      {{- with .Values.topologySpreadConstraints }}
      {{- $ownPods := dict "matchLabels" (include "ringserve.selector" $ | fromYaml) }}
      topologySpreadConstraints:
        {{- range . }}
        - {{ set (deepCopy .) "labelSelector" (.labelSelector | default $ownPods) | toJson }}
        {{- end }}
      {{- end }}
      containers:
        - name: ringserve
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          args:
            - /model
            - {{ printf "--served-model-name=%s" .Values.model.name | quote }}
            - --shutdown-delay={{ .Values.shutdownDelay }}
            - --shutdown-timeout={{ .Values.shutdownTimeout }}
            {{- if .Values.keysSecret }}
            - --api-key-file=/etc/ringserve/keys/keys
            {{- end }}
            {{- if .Values.tlsSecret }}
            - --ssl-certfile=/etc/ringserve/tls/tls.crt
            - --ssl-keyfile=/etc/ringserve/tls/tls.key
            {{- end }}
            {{- if .Values.peers.keySecret }}
            - --peers=https://{{ include "ringserve.podsHost" . }}:8000
            - --peer-key-file=/etc/ringserve/peers/key
            {{- with .Values.peers.caEntry }}
            - --ssl-ca-certs=/etc/ringserve/tls/{{ . }}
            {{- end }}
            {{- end }}
            {{- if .Values.audit.enabled }}
            - --audit-log=/var/log/ringserve/audit.jsonl
            {{- end }}
            {{- if .Values.strictPrivacy }}
            - --strict-privacy
            {{- end }}
            {{- range .Values.args }}
            {{- /* As JSON, so that a large number does not become 1e+09. */}}
            - {{ ternary . (toJson .) (kindIs "string" .) | quote }}
            {{- end }}
          env: {{ toJson .Values.env }}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /health, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            failureThreshold: {{ div .Values.startupTimeout 2 | max 1 }}
          livenessProbe:
            httpGet: {path: /health, port: http, scheme: {{ $scheme }}}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /ready, port: http, scheme: {{ $scheme }}}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: model, mountPath: /model, subPath: {{ quote .Values.model.subPath }}, readOnly: true}
            {{- if .Values.keysSecret }}
            - {name: keys, mountPath: /etc/ringserve/keys, readOnly: true}
            {{- end }}
            {{- if .Values.tlsSecret }}
            - {name: tls, mountPath: /etc/ringserve/tls, readOnly: true}
            {{- end }}
            {{- if .Values.peers.keySecret }}
            - {name: peers, mountPath: /etc/ringserve/peers, readOnly: true}
            {{- end }}
            {{- if .Values.audit.enabled }}
            - {name: audit, mountPath: /var/log/ringserve}
            {{- end }}
            {{- range $path, $_ := .Values.tmpfs }}
            - {name: tmpfs-{{ adler32sum $path }}, mountPath: {{ quote $path }}}
            {{- end }}
      volumes:
        - {{ merge (dict "name" "model") .Values.model.volume | toJson }}
        {{- with .Values.keysSecret }}
        - {name: keys, secret: {secretName: {{ quote . }}, defaultMode: 0440}}
        {{- end }}
        {{- with .Values.tlsSecret }}
        - {name: tls, secret: {secretName: {{ quote . }}, defaultMode: 0440}}
        {{- end }}
        {{- with .Values.peers.keySecret }}
        - {name: peers, secret: {secretName: {{ quote . }}, defaultMode: 0440}}
        {{- end }}
        {{- range $path, $size := .Values.tmpfs }}
        - {name: tmpfs-{{ adler32sum $path }}, emptyDir: {medium: Memory, sizeLimit: {{ quote $size }}}}
        {{- end }}
  {{- if .Values.audit.enabled }}
  volumeClaimTemplates:
    - metadata: {name: audit}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: {{ quote .Values.audit.size }}}}
        {{- with .Values.audit.storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
  {{- end }}
