# A Hugging Face name, or a folder in one of the volumes. Required.
model: ""

# Flags for routers and workers alike, as in --revision=main. The lists under router, worker and each role add to these.
flags: []
# How long requests may go on after a pod is told to stop.
drainSeconds: 120

# A Secret of yours with the keys secret, api-key, admin-key, redis-password and, if you like, metrics-key.
# By default the chart makes one.
existingSecret: ""
# A Secret whose key `token` is a Hugging Face token.
huggingFaceSecret: ""

# The volume for downloaded models and compiled kernels, as in {persistentVolumeClaim: {claimName: models}}.
# Every router and worker mounts it. By default each pod has an empty one, and downloads the model again.
cache: {}
# More for every router and worker, as in a pod's spec.
env: []
volumes: []
volumeMounts: []
imagePullSecrets: []

router:
  image: baton-router:local
  replicas: 2
  flags: []
  # A stopping router goes on listening for this long, while proxies learn that it is leaving.
  preStopSeconds: 10
  resources:
    requests: {cpu: 1, memory: 1Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# For both roles. Any of these can be set again under context or generation.
worker:
  image: baton-worker:local
  replicas: 1
  flags: []
  # How many GPUs each worker divides the model among. With 0 it runs on CPUs, with a thread for each one requested.
  gpus: 1
  gpuResource: nvidia.com/gpu
  # The RuntimeClass that gives pods their GPUs, where the default one does not. On k3s it is nvidia.
  runtimeClassName: ""
  sharedMemory: 1Gi
  resources:
    requests: {cpu: 2, memory: 8Gi}
  # This needs spare GPUs for a worker of each role. Without them, use {maxSurge: 0, maxUnavailable: 1}.
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  # With autoscaling, a role has from `replicas` to this many workers.
  maxReplicas: 8
context: {}
generation: {}

redis:
  # A Secret whose key `url` names a Redis of yours. By default the chart runs one.
  urlSecret: ""
  image: redis:7.2-alpine
  resources:
    requests: {cpu: 100m, memory: 512Mi}

service:
  type: ClusterIP

ingress:
  # With a host, an Ingress serves the APIs there, and nothing else.
  host: ""
  className: ""
  tlsSecret: ""
  annotations: {}

networkPolicy:
  enabled: true

monitoring:
  # Adds a PodMonitor, which needs the Prometheus Operator.
  enabled: false
  # The labels by which your Prometheus selects monitors and rules.
  labels: {}
  # The pods that the network policy lets scrape workers.
  scrapers:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
      podSelector:
        matchLabels: {app.kubernetes.io/name: prometheus}
  # The text of a rules file, as from --set-file monitoring.rules=deploy/monitoring/alerts.yaml.
  rules: ""

autoscaling:
  # The URL of the Prometheus that scrapes this fleet. With one, KEDA scales each role to meet these targets.
  prometheus: ""
  # For each context worker: prompt tokens that wait to be computed.
  queuedTokens: 8192
  # For each generation worker: the share of its cache that running requests hold, and requests that wait for room.
  cacheUse: 0.7
  waitingRequests: 4
