image:
  repository: ringserve # built from deploy/Dockerfile and pushed to your own registry
  tag: "" # default: the chart's appVersion
  pullSecrets: []

replicas: 1 # unless autoscaling is enabled

model:
  name: default # what clients put in `model`
  volume: {} # required: any volume source, as in {persistentVolumeClaim: {claimName: models}}
  subPath: ""

# More flags of `ringserve serve`.
args: [--quantization, int8, --kv-cache-dtype, int8]
env: []

# Secrets that exist already. Without keysSecret, anyone who can reach a pod may use it.
keysSecret: "" # its entry `keys` is the key file
tlsSecret: "" # of type kubernetes.io/tls

# With a keySecret, streams move between the pods and outlive a restart. It needs tlsSecret, with a
# certificate that names the headless Service: RELEASE-ringserve-pods.NAMESPACE.svc.
peers:
  keySecret: "" # its entry `key` is the secret that the pods share
  caEntry: ca.crt # of tlsSecret: the certificate's authority; "" for a public one, or none

strictPrivacy: false # refuse to start unless every promise holds; the pod must have no swap
shutdownDelay: 5 # seconds of normal service, while the pod is taken out of the Service
shutdownTimeout: 25
startupTimeout: 600

audit:
  enabled: false # a volume claim for each replica, since each keeps its own hash chain
  size: 1Gi
  storageClassName: ""

# The threads follow the CPU limit and the pool follows the memory limit. Whole cores, with
# requests equal to limits, let the kubelet give the pod cores of its own.
resources:
  limits: {cpu: "2", memory: 4Gi}
  requests: {cpu: "2", memory: 4Gi}

# Folders in memory, by path, with their sizes. A GPU needs {/tmp: 1Gi} for Triton's cache.
tmpfs: {}

service:
  port: 8000
  sessionAffinity: "" # default: None with peers, else ClientIP, so that a resume finds its stream

networkPolicy:
  enabled: true # no egress at all; with peers, only to the other pods and to `dns`
  from: # who may connect; add the ingress controller and Prometheus
    - podSelector: {}
  dns: # with NodeLocal DNSCache, add its address as an ipBlock
    - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: kube-system}}
      podSelector: {matchLabels: {k8s-app: kube-dns}}

podDisruptionBudget:
  enabled: true
  maxUnavailable: 1 # the other pods must have room for the streams of this many

# It needs the metrics of deploy/prometheus/adapter.yaml. CPU use is no guide, since one request
# keeps every core busy.
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  targets: # averages over the pods; null leaves one out
    ringserve_streams_usage: 500m # half, so that either of two pods can take the other's streams
    ringserve_kv_cache_usage: 700m
    ringserve_requests_waiting: 4
    ringserve_stream_queued_tokens: 10000
  scaleDownWithoutPeers: false # it ends the streams of the pod that goes

serviceMonitor:
  enabled: false # needs the Prometheus Operator
  interval: 15s
  labels: {}
  tlsConfig: {}

nodeSelector: {}
tolerations: []
affinity: {}
# One without a labelSelector gets that of this release's pods.
topologySpreadConstraints:
  - {topologyKey: kubernetes.io/hostname, maxSkew: 1, whenUnsatisfiable: ScheduleAnyway}
  - {topologyKey: topology.kubernetes.io/zone, maxSkew: 1, whenUnsatisfiable: ScheduleAnyway}
