# spendbus init DIR && docker compose -f infra/compose.yaml --env-file DIR/compose.env up -d --build
name: spendbus

x-confined: &confined
  # The secrets are mounted from the host, where only this user can read them.
  user: ${SPENDBUS_USER:?pass the compose.env that spendbus init wrote to --env-file}
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  mem_limit: 1g

x-bus: &bus
  HOME: /tmp
  SPENDBUS_NATS_URL: tls://nats:4222
  SPENDBUS_NATS_CA: /run/secrets/ca.crt
  SPENDBUS_NATS_CREDS: /run/secrets/role.nk

x-service: &service
  <<: *confined
  build: {context: .., dockerfile: infra/Dockerfile}
  tmpfs: [/tmp]
  environment: *bus
  secrets: [ca.crt, {source: service.nk, target: role.nk}]
  depends_on:
    provision: {condition: service_completed_successfully}
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8321/readyz', timeout=3)"]
    interval: 10s

services:
  nats:
    <<: *confined
    image: nats:2.15.1-alpine
    command: [--config, /etc/nats/nats.conf]
    ports: ["${SPENDBUS_NATS_BIND:-127.0.0.1}:4222:4222"]
    volumes:
      - {type: bind, source: "${SPENDBUS_DIR:?}/data", target: /data}
    secrets:
      - {source: nats.conf, target: /etc/nats/nats.conf}
      - {source: server.crt, target: /etc/nats/tls/server.crt}
      - {source: server.key, target: /etc/nats/tls/server.key}
    healthcheck:
      test: [CMD, wget, -qO-, "http://127.0.0.1:8222/healthz"]
      interval: 3s
      start_period: 5m
  provision:
    <<: *service
    command: [provision]
    restart: "no"
    secrets: [ca.crt, {source: operator.nk, target: role.nk}]
    depends_on:
      nats: {condition: service_healthy}
    healthcheck: {disable: true}
  ledger:
    <<: *service
    command: [serve, ledger, --port, "8321"]
  policy:
    <<: *service
    command: [serve, policy, --port, "8321"]
  web:
    <<: *service
    command: [serve, web, --host, 0.0.0.0, --port, "8321"]
    ports: ["127.0.0.1:8321:8321"]
    environment:
      <<: *bus
      SPENDBUS_VIEW_TOKEN: ${SPENDBUS_VIEW_TOKEN:?}
      SPENDBUS_ABORT_TOKEN: ${SPENDBUS_ABORT_TOKEN:-}
      SPENDBUS_WEB_HOSTS: ${SPENDBUS_WEB_HOSTS:-}
      SPENDBUS_WEBHOOK_URL: ${SPENDBUS_WEBHOOK_URL:-}
      SPENDBUS_WEBHOOK_FORMAT: ${SPENDBUS_WEBHOOK_FORMAT:-}
      SPENDBUS_WEBHOOK_SECRET: ${SPENDBUS_WEBHOOK_SECRET:-}

secrets:
  ca.crt: {file: "${SPENDBUS_DIR:?}/ca.crt"}
  nats.conf: {file: "${SPENDBUS_DIR:?}/nats.conf"}
  server.crt: {file: "${SPENDBUS_DIR:?}/server.crt"}
  server.key: {file: "${SPENDBUS_DIR:?}/server.key"}
  service.nk: {file: "${SPENDBUS_DIR:?}/service.nk"}
  operator.nk: {file: "${SPENDBUS_DIR:?}/operator.nk"}
