# `spendbus init DIR` writes DIR/values.yaml, which has keys, tls, nats.config and the web tokens. None has a default.
keys: {}
tls: {}

image:
  repository: "" # Required: where you pushed the image that infra/Dockerfile builds.
  tag: "" # Default: the chart's appVersion.
  pullSecrets: [] # As in a pod: [{name: ...}]

nats:
  existing:
    url: "" # With it, the chart starts no NATS.
    ca: "" # The PEM of its authority, unless the system trusts it.
  config: {}
  image: nats:2.15.1-alpine
  storage: 20Gi
  storageClass: ""
  resources:
    requests: {cpu: 250m, memory: 512Mi}
    limits: {cpu: "2", memory: 2Gi}

provision:
  replicas: null # Copies of each stream. Default: as it is now; for a new stream 3 in a cluster.
  retention: "" # Such as 400d, or none. Default: as it is now; for a new stream, for ever.
  resources: &resources
    requests: {cpu: 100m, memory: 128Mi}
    limits: {cpu: "1", memory: 1Gi}

# `env` is a container's list of variables, so an entry can come from a Secret of yours.
ledger: {replicas: 2, env: [], resources: *resources}
policy: {replicas: 2, env: [], resources: *resources}
web:
  replicas: 2
  env: []
  resources: *resources
  hosts: [] # Names to answer to, besides loopback and the Service's.

networkPolicy:
  enabled: true
  # Who may connect, besides this release's pods. Each is a list of NetworkPolicy peers.
  natsFrom:
    - podSelector: {matchLabels: {spendbus/client: "true"}}
  webFrom:
    - podSelector: {matchLabels: {spendbus/client: "true"}}

# An example of an agent as a Job. It runs again whenever these values or the image change.
runner:
  enabled: false
  args: [run, Say hello, --budget, "1"]
  providerSecret: "" # Required: a Secret of yours with the provider's variables, such as ANTHROPIC_API_KEY.
  env: []
  backoffLimit: 0 # Each retry is a new run, with a budget of its own.
  resources:
    requests: {cpu: 250m, memory: 512Mi}
    limits: {cpu: "2", memory: 2Gi}
