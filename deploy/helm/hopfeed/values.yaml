image:
  # No image is published. Build deploy/Dockerfile, and push it where the cluster can pull it.
  repository: hopfeed
  # The chart's appVersion, if empty.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Names the Service and all else. By default it follows from the release's name.
fullnameOverride: ""
# Servers, or with `sharding.shards`, the replicas of each shard.
replicas: 2

# With neither setting and no `bucket.urls`, the pods serve the demo graph.
stores:
  # Any volume source that all pods can mount, such as {persistentVolumeClaim: {claimName: graphs}}.
  # It is mounted read-only.
  volume: {}
  # The stores' folders within it. A graph is named after its folder.
  paths: []

# Stores in object storage. Each pod downloads its own files, so the pods share no volume.
bucket:
  # Such as [s3://graphs/products]. A graph is named after the last part of its URL.
  urls: []
  # An existing Secret whose keys become variables, such as AWS_SECRET_ACCESS_KEY. For a role of the
  # pods' own, set `serviceAccountName` instead. Put AWS_REGION and the like into `env`.
  secret: ""
  # Any writable volume source of a pod's own, with room for its files. By default an emptyDir.
  cacheVolume: {}
  # For shards: the spec of a claim for each pod, which keeps the cache when the pod is replaced.
  cacheClaim: {}

# For stores that outgrow one machine. It needs Kubernetes 1.28.
sharding:
  # Each shard holds its own partitions, in each of its `replicas`. With 0, every pod holds all.
  shards: 0
  # With `whole`, every shard holds all edges, and samples without asking the others.
  topology: own
  # Memory in each shard for the other shards' hottest rows, such as 16GiB.
  hotRows: 0
  # Shards send every row themselves, and tell no trainer the pods' names.
  relay: false
  peerTimeout: 5s
  # The authority of the certificate in `tls.secret`. By default shards trust that one's own chain.
  peerCA:
    secret: ""
    key: ca.crt
  # Before it starts, a pod copies its own files from `stores.volume`, and then serves the copy.
  copy:
    enabled: false
    # The spec of a claim for each pod, which keeps the copy over restarts, such as
    # {storageClassName: local, resources: {requests: {storage: 200Gi}}}. By default an emptyDir.
    volumeClaim: {}
  # With OnDelete, an upgrade restarts no pod, so that you choose when each goes.
  updateStrategy: RollingUpdate
  # Rows travel between all the pods, so the scheduler tries to keep them within one of these,
  # and does not spread them over it.
  keepWithin: topology.kubernetes.io/zone

# For tables that do not fit `server.tableMemory`: any writable volume source of a pod's own. By
# default an emptyDir on the node's disk, of which `server.scratchSize` may be used. Any but an
# emptyDir or a hostPath gives the pod an fsGroup.
scratchVolume: {}

# Lets any pod that can reach the port read the graphs.
allowAnonymous: false

# Secrets that exist already, so that none passes through Helm's values.
token:
  # Its key holds one bearer token a line. Without this, `clientCA` or `allowAnonymous`, the chart
  # makes a Secret with a random token.
  secret: ""
  key: token
tls:
  # It has the keys tls.crt and tls.key, and for `metrics.serviceMonitor` also ca.crt.
  secret: ""
clientCA:
  # Its key holds the authority that clients' certificates must come from. It needs `tls`.
  secret: ""
  key: ca.crt

# Flags of `hopfeed serve`, in camel case: {memory: 8GiB, maxCalls: 4096, paging: disk}.
server:
  logFormat: json
# "[::]" in a cluster with IPv6 addresses.
listenHost: 0.0.0.0
# Further variables, such as [{name: HOPFEED_LOG, value: hopfeed=debug}].
env: []

# How long a pod may take to listen, and to finish its calls once it is told to stop. It may take
# any time to check its stores, but an update reports a failure ten minutes after startupSeconds.
startupSeconds: 300
drainSeconds: 20
# How long a new pod is ready before an old one goes, so that its address has reached the clients
# through DNS caches.
minReadySeconds: 30
# Pods above `replicas` during an update. The cluster needs room for them. Not for shards.
maxSurge: 1

disruptionBudget:
  enabled: true
  # With shards it holds for each of them, and leaves it at least one of several replicas.
  maxUnavailable: 1

# Sized for the demo. The page cache counts towards a memory limit, so leave room for the stores.
resources:
  requests:
    cpu: "1"
    memory: 2Gi

metrics:
  # The prometheus.io/* annotations. They cannot carry a token or a certificate.
  annotations: false
  # For the Prometheus Operator.
  serviceMonitor:
    enabled: false
    labels: {}
    # Merged over the endpoint that the chart derives from `token` and `tls`.
    endpoint: {}

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile:
    type: RuntimeDefault
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]

# The scheduler spreads the pods over these where it can. It also keeps a shard's replicas apart
# on them. Use `affinity` to insist.
spreadOver: [kubernetes.io/hostname, topology.kubernetes.io/zone]
affinity: {}
nodeSelector: {}
tolerations: []
priorityClassName: ""
serviceAccountName: ""
podAnnotations: {}
podLabels: {}
