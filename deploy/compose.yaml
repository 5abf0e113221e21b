# docker compose up                        two replicas of the demo graph
# docker compose run --rm trainer          GraphSAGE, fed by both
# docker compose --profile monitoring up   also Prometheus and Grafana
#
# Nothing here asks for a token or a password, so ports are published on loopback only.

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

  trainer:
    <<: *confined
    profiles: [trainer]
    build:
      context: ..
      dockerfile: deploy/trainer.Dockerfile
      args: [PYTHON_IMAGE]
    command: ["grpc://sampler:8815", --digest]
    # Python ignores SIGTERM as process 1.
    init: true
    depends_on:
      sampler-1: { condition: service_healthy }
      sampler-2: { condition: service_healthy }

  prometheus:
    profiles: [monitoring]
    image: ${PROMETHEUS_IMAGE:-prom/prometheus:v3.5.0}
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
