# Kafka, Redis, two workers and the API on one machine. Ports are published on loopback only.
#
# First write your own settings to .env. Keep a copy: without the key, the store's subscribers are lost.
#
#   (umask 077; set -C; printf '%s\n' CELLTIDE_TIMEZONE=Europe/Rome \
#       CELLTIDE_KEY=$(openssl rand -hex 32) CELLTIDE_SUBSCRIBER_TOKENS=$(openssl rand -hex 24) > .env)
#
#   docker compose up -d                  then send records to the topic `cdr` at 127.0.0.1:9092
#   docker compose --profile demo up -d   or let a simulated city send them
#
# The dashboard is at http://127.0.0.1:8000 and asks for the token. `docker compose down -v` deletes all data.
name: celltide

x-celltide: &celltide
  build: .
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  volumes: ["history:/var/lib/celltide/history"]
  environment: &settings
    CELLTIDE_KAFKA: kafka:19092
    CELLTIDE_STORE: redis://redis:6379/0
    CELLTIDE_HISTORY: /var/lib/celltide/history
    CELLTIDE_AUDIT_LOG: "-"
    CELLTIDE_AUDIT_RETENTION_DAYS: ${CELLTIDE_AUDIT_RETENTION_DAYS:-365}
    CELLTIDE_TIMEZONE: ${CELLTIDE_TIMEZONE:-}
    CELLTIDE_KEY: ${CELLTIDE_KEY:-}
  depends_on:
    topic: {condition: service_completed_successfully}
    redis: {condition: service_healthy}

services:
  kafka:
    image: apache/kafka:4.4.0
    restart: unless-stopped
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: INTERNAL://:19092,HOST://:9092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: INTERNAL://kafka:19092,HOST://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INTERNAL:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INTERNAL
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-cluster.sh, cluster-id, --bootstrap-server, "kafka:19092"]
      interval: 1m
      timeout: 30s
      start_period: 2m
      start_interval: 3s

  topic:
    image: apache/kafka:4.4.0
    command: >-
      /opt/kafka/bin/kafka-topics.sh --bootstrap-server kafka:19092
      --create --if-not-exists --topic cdr --partitions 8
    depends_on:
      kafka: {condition: service_healthy}

  redis:
    image: redis:8
    restart: unless-stopped
    # Redis holds the only copy of its data, so it must refuse a write rather than evict a key.
    command: redis-server --appendonly yes --appendfsync everysec --rdbcompression no --maxmemory-policy noeviction
    ports: ["127.0.0.1:6379:6379"]
    volumes: ["redis:/data"]
    healthcheck:
      test: [CMD-SHELL, "redis-cli ping | grep -q PONG"]
      interval: 5s
      start_period: 5m

  worker:
    <<: *celltide
    command: worker --topic cdr --metrics-host 0.0.0.0 --metrics-port 9464
    ports: ["127.0.0.1:9464-9465:9464"]  # widen the range for more replicas
    stop_grace_period: 1m
    deploy:
      replicas: 2

  api:
    <<: *celltide
    command: serve --host 0.0.0.0 --port 8000
    ports: ["127.0.0.1:8000:8000"]
    environment:
      <<: *settings
      CELLTIDE_AGGREGATE_TOKENS: ${CELLTIDE_AGGREGATE_TOKENS:-}
      CELLTIDE_SUBSCRIBER_TOKENS: ${CELLTIDE_SUBSCRIBER_TOKENS:-}

  # Four weeks of a simulated city in 70 minutes: a ten-minute slot every second.
  feed:
    <<: *celltide
    profiles: [demo]
    restart: "no"
    entrypoint: [sh, -ec]
    command:
      - |
        celltide simulate city --subscribers 20000 --days 28
        celltide load grid city/grid.geojson
        for table in cells labels ratings customers; do celltide load $$table city/$$table.csv; done
        celltide produce city/cdr.csv --topic cdr --speed 600

volumes:
  history:
  kafka:
  redis:
