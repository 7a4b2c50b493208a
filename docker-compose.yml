# docker compose up --scale worker=3
# docker compose exec api cat /keys/first_key
name: fewbits

x-fewbits: &fewbits
  build: .
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  env_file:
    - path: fewbits.env  # optional: any FEWBITS_* and AWS_* settings
      required: false
  environment:
    FEWBITS_SECRETS_DIR: /secrets
    FEWBITS_DATA_DIR: /data
    FEWBITS_UPLOADS_URL: ${FEWBITS_UPLOADS_URL:-/uploads}

x-after-setup: &after-setup
  migrate: {condition: service_completed_successfully}
  redis: {condition: service_healthy}

x-after-passwords: &after-passwords
  passwords: {condition: service_completed_successfully}

services:
  passwords:
    <<: *fewbits
    command: fewbits setup passwords /secrets --postgres postgres:5432 --redis redis:6379
    volumes: ["secrets:/secrets"]

  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: fewbits
      POSTGRES_DB: fewbits
      POSTGRES_PASSWORD_FILE: /secrets/postgres_password
    volumes: ["secrets:/secrets:ro", "postgres:/var/lib/postgresql/data"]
    healthcheck:
      # Over TCP, because the image's first start answers on its socket before it is ready.
      test: [CMD, pg_isready, -h, 127.0.0.1, -p, "5432", -U, fewbits]
      interval: 2s
      retries: 60
    depends_on: *after-passwords
    restart: unless-stopped

  redis:
    image: redis:8
    # It carries only wake-up calls, so it saves nothing.
    command: [redis-server, /secrets/redis.conf, --port, "6379", --save, ""]
    volumes: ["secrets:/secrets:ro"]
    healthcheck:
      test:
        - CMD-SHELL
        - REDISCLI_AUTH=$$(cat /secrets/redis_password) redis-cli -p 6379 ping | grep -q PONG
      interval: 2s
      retries: 60
    depends_on: *after-passwords
    restart: unless-stopped

  migrate:
    <<: *fewbits
    command: fewbits setup database --first-key /keys/first_key
    volumes: ["secrets:/secrets:ro", "keys:/keys"]
    depends_on:
      postgres: {condition: service_healthy}

  api:
    <<: *fewbits
    command: fewbits serve --host 0.0.0.0 --port 8000 --workers 0
    ports: ["${FEWBITS_PORT:-8000}:8000"]
    volumes: ["secrets:/secrets:ro", "keys:/keys:ro", "uploads:/uploads", "/data"]
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import urllib.request as r; r.urlopen("http://127.0.0.1:8000/readyz")
      interval: 10s
      start_period: 30s
    depends_on: *after-setup
    restart: unless-stopped

  worker:
    <<: *fewbits
    command: fewbits worker
    volumes: ["secrets:/secrets:ro", "uploads:/uploads", "/data"]
    healthcheck:
      # Each sweep that reaches the database touches this file.
      test: [CMD-SHELL, "find /data/swept -mmin -1 | grep -q ."]
      interval: 10s
      start_period: 30s
    stop_grace_period: 20s
    depends_on: *after-setup
    restart: unless-stopped

volumes:
  secrets:
  keys:
  uploads:
  postgres:
