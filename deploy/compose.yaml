# docker compose up                        two replicas of the demo graph
# docker compose run --rm trainer          GraphSAGE, fed by both
# docker compose --profile monitoring up   also Prometheus and Grafana
# docker compose --profile shards up       also three shards of the store $STORE, two replicas each
#
# The shards want a token from the file $HOPFEED_TOKEN_FILE, and do not start without one. The demo
# graph, Prometheus and Grafana ask for nothing, so ports are published on loopback only.

name: hopfeed

x-confined: &confined
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-sampler: &sampler
  <<: *confined
  image: ${HOPFEED_IMAGE:-hopfeed}
  # No registry has it. sampler-1 builds it, if it is missing.
  pull_policy: never
  environment:
    HOPFEED_DEMO: "true"
    # /tmp is memory here. For tables on disk, mount a volume and name it in HOPFEED_SCRATCH.
    HOPFEED_SCRATCH_SIZE: "0"
  networks:
    default:
      # This name has the address of every running replica.
      aliases: [sampler]
  restart: unless-stopped
  # Longer than --drain-timeout.
  stop_grace_period: 30s

x-token-file: &token-file
  HOPFEED_TOKEN_FILE: ${HOPFEED_TOKEN_FILE:+/run/secrets/token}

x-store: &store
  type: bind
  source: ${STORE:-./store}
  target: /source
  read_only: true
  bind: { create_host_path: false }

# Gives a shard's volume the files that it needs, and no others. Its replicas share the volume.
x-copy: &copy
  <<: *confined
  profiles: [shards]
  image: ${HOPFEED_IMAGE:-hopfeed}
  pull_policy: never
  network_mode: none
  healthcheck: { disable: true }

x-shard: &shard
  <<: *sampler
  profiles: [shards]
  secrets: [token]
  environment:
    <<: *token-file
    HOPFEED_ALLOW_ANONYMOUS: ${HOPFEED_ALLOW_ANONYMOUS:-}
    HOPFEED_PEERS: "${SHARD_PEERS:-\
      grpc://shard-0:8815|grpc://shard-0b:8815,\
      grpc://shard-1:8815|grpc://shard-1b:8815,\
      grpc://shard-2:8815|grpc://shard-2b:8815}"
    HOPFEED_HOT_ROWS: ${HOT_ROWS:-0}
  networks:
    default:
      aliases: [shards]

volumes: { shard-0: {}, shard-1: {}, shard-2: {} }

secrets:
  # The demo needs none.
  token: { file: "${HOPFEED_TOKEN_FILE:-/dev/null}" }

services:
  sampler-1:
    <<: *sampler
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      args: [RUST_IMAGE, RUNTIME_IMAGE]
    ports:
      - 127.0.0.1:${SAMPLER_1_PORT:-8815}:8815
      - 127.0.0.1:${SAMPLER_1_HTTP_PORT:-9815}:9815

  sampler-2:
    <<: *sampler
    depends_on: [sampler-1]
    ports:
      - 127.0.0.1:${SAMPLER_2_PORT:-8816}:8815
      - 127.0.0.1:${SAMPLER_2_HTTP_PORT:-9816}:9815

  copy-0:
    <<: *copy
    command: [shard, /source, --shard=0, --shards=3, --to=/stores/graph]
    volumes: [*store, shard-0:/stores]

  shard-0: &shard-0
    <<: *shard
    command: [serve, /stores/graph, --shard=0]
    volumes: [shard-0:/stores:ro]
    depends_on:
      copy-0: { condition: service_completed_successfully }
    ports:
      - 127.0.0.1:${SHARD_0_PORT:-8820}:8815
      - 127.0.0.1:${SHARD_0_HTTP_PORT:-9820}:9815

  shard-0b:
    <<: *shard-0
    ports:
      - 127.0.0.1:${SHARD_0B_PORT:-8823}:8815
      - 127.0.0.1:${SHARD_0B_HTTP_PORT:-9823}:9815

  copy-1:
    <<: *copy
    command: [shard, /source, --shard=1, --shards=3, --to=/stores/graph]
    volumes: [*store, shard-1:/stores]

  shard-1: &shard-1
    <<: *shard
    command: [serve, /stores/graph, --shard=1]
    volumes: [shard-1:/stores:ro]
    depends_on:
      copy-1: { condition: service_completed_successfully }
    ports:
      - 127.0.0.1:${SHARD_1_PORT:-8821}:8815
      - 127.0.0.1:${SHARD_1_HTTP_PORT:-9821}:9815

  shard-1b:
    <<: *shard-1
    ports:
      - 127.0.0.1:${SHARD_1B_PORT:-8824}:8815
      - 127.0.0.1:${SHARD_1B_HTTP_PORT:-9824}:9815

  copy-2:
    <<: *copy
    command: [shard, /source, --shard=2, --shards=3, --to=/stores/graph]
    volumes: [*store, shard-2:/stores]

  shard-2: &shard-2
    <<: *shard
    command: [serve, /stores/graph, --shard=2]
    volumes: [shard-2:/stores:ro]
    depends_on:
      copy-2: { condition: service_completed_successfully }
    ports:
      - 127.0.0.1:${SHARD_2_PORT:-8822}:8815
      - 127.0.0.1:${SHARD_2_HTTP_PORT:-9822}:9815

  shard-2b:
    <<: *shard-2
    ports:
      - 127.0.0.1:${SHARD_2B_PORT:-8825}:8815
      - 127.0.0.1:${SHARD_2B_HTTP_PORT:-9825}:9815

  trainer:
    <<: *confined
    profiles: [trainer]
    build:
      context: ..
      dockerfile: deploy/trainer.Dockerfile
      args: [RUST_IMAGE, PYTHON_IMAGE]
    command: ["grpc://sampler:8815", --digest]
    secrets: [token]
    environment: *token-file
    # Python ignores SIGTERM as process 1.
    init: true
    depends_on:
      sampler-1: { condition: service_healthy }
      sampler-2: { condition: service_healthy }

  prometheus:
    profiles: [monitoring]
    image: ${PROMETHEUS_IMAGE:-prom/prometheus:v3.5.0}
    secrets: [token]
    volumes:
      - ./monitoring/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
    ports:
      - 127.0.0.1:${PROMETHEUS_PORT:-9090}:9090

  grafana:
    profiles: [monitoring]
    image: ${GRAFANA_IMAGE:-grafana/grafana:12.1.0}
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/hopfeed.json
    volumes:
      - ./monitoring/grafana-datasource.yaml:/etc/grafana/provisioning/datasources/hopfeed.yaml:ro
      - ./monitoring/grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/hopfeed.yaml:ro
      - ./monitoring/dashboard.json:/etc/grafana/dashboards/hopfeed.json:ro
    ports:
      - 127.0.0.1:${GRAFANA_PORT:-3000}:3000
    depends_on: [prometheus]
