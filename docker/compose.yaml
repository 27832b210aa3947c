# docker compose -f docker/compose.yaml up          then open http://127.0.0.1:3000
#
# docs/reference/cluster.md lists the STOKER_* variables. torchrun reads its own options from PET_*, so the
# override files change those and leave the command alone.
name: stoker

x-stoker: &stoker
  build:
    context: ..
    dockerfile: docker/Dockerfile
  init: true
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]

x-job: &job
  type: bind
  source: ${STOKER_CODE:-../examples}
  target: /job
  read_only: true

x-health: &health
  interval: 10s
  timeout: 5s
  start_period: 5m

x-trainer: &trainer
  <<: *stoker
  command: >-
    torchrun -m trainer.main ${STOKER_JOB:-lm}
    --out /runs/${STOKER_RUN:-default}
    --loaders.connect tcp://loader:7700 --keys /keys/trainer
    --metrics.host 0.0.0.0 --metrics.port 9400
    ${STOKER_OPTIONS:-}
  environment:
    PET_NPROC_PER_NODE: ${STOKER_RANKS:-2}
    PET_MAX_RESTARTS: 3
    # torchrun kills its ranks this long after SIGTERM, so it has to grow with the grace period.
    # torch 2.11 ignores it and allows 30 s.
    TORCH_ELASTIC_SHUTDOWN_TIMEOUT: 110
  stop_grace_period: 2m
  volumes:
    - *job
    - runs:/runs
    - trainer-keys:/keys/trainer:ro
  networks:
    default:
      aliases: [ranks] # one name for every trainer node, for Prometheus
  depends_on:
    keygen:
      condition: service_completed_successfully
    loader: # also makes the trainer stop first, while the loaders are still up
      condition: service_started
  healthcheck:
    <<: *health
    test: [CMD, python, -c, "import urllib.request as web; web.urlopen('http://127.0.0.1:9400/metrics')"]

services:
  # Makes the keys once, and gives each side its own secret and the other's public key.
  keygen:
    <<: *stoker
    command:
      - sh
      - -ec
      - |
        stoker keygen /keys/all
        cp --update /keys/all/trainer.key_secret /keys/all/loader.key /keys/trainer
        cp --update /keys/all/loader.key_secret /keys/all/trainer.key /keys/loader
    network_mode: none
    volumes:
      - keys:/keys/all
      - trainer-keys:/keys/trainer
      - loader-keys:/keys/loader

  trainer:
    <<: *trainer
    hostname: trainer

  # Off until compose.nodes.yaml turns it on. It is here so that compose.gpu.yaml can name it.
  trainer-2:
    <<: *trainer
    hostname: trainer-2
    profiles: [nodes]

  loader:
    <<: *stoker
    command: >-
      python -m loader_workers ${STOKER_JOB:-lm}
      --bind tcp://0.0.0.0:7700 --workers ${STOKER_WORKERS:-1} --keys /keys/loader
      --metrics.host 0.0.0.0 --metrics.port 9500
    restart: on-failure:5
    stop_grace_period: 30s # a loader host drains for up to 20 s
    volumes:
      - *job
      - type: bind # only here, since ranks never open the data
        source: ${STOKER_DATA:-${STOKER_CODE:-../examples}}
        target: /data
        read_only: true
      - loader-keys:/keys/loader:ro
    depends_on:
      keygen:
        condition: service_completed_successfully
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import urllib.request as web; web.urlopen('http://127.0.0.1:9500/metrics')"]

  prometheus:
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yaml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=90d
    init: true
    restart: unless-stopped
    ports:
      - 127.0.0.1:${STOKER_PROMETHEUS_PORT:-9090}:9090
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]

  grafana:
    image: grafana/grafana:12.3.0
    environment:
      # Everything is provisioned from files, so there is no admin and no password: visitors can only look.
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/run.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
    init: true
    restart: unless-stopped
    ports:
      - 127.0.0.1:${STOKER_GRAFANA_PORT:-3000}:3000
    volumes:
      # The image's other provisioning folders stay in place, since Grafana logs an error for each that is missing.
      - ./grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
    depends_on:
      prometheus:
        condition: service_started
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]

volumes:
  runs:
  keys:
  trainer-keys:
  loader-keys:
  prometheus:
