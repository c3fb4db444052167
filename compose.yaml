# make secrets && docker compose up --detach --wait
name: brainztableinator

services:
  brainztableinator:
    build: .
    restart: unless-stopped
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 15s
    ports: ["127.0.0.1:8010:8010"]
    secrets: [postgres_password, rabbitmq_password]
    environment:
      POSTGRES_HOST: postgres
      POSTGRES_DATABASE: musicbrainz
      POSTGRES_USERNAME: musicbrainz
      POSTGRES_PASSWORD_FILE: /run/secrets/postgres_password
      RABBITMQ_USERNAME: musicbrainz
      RABBITMQ_PASSWORD_FILE: /run/secrets/rabbitmq_password
      STARTUP_DELAY: "0"
    depends_on:
      postgres: {condition: service_healthy}
      rabbitmq: {condition: service_healthy}

  postgres:
    image: postgres:18
    command: [postgres, --max_wal_size=4GB, --shared_buffers=1GB]
    restart: unless-stopped
    shm_size: 512mb
    stop_grace_period: 60s
    ports: ["127.0.0.1:5432:5432"]
    volumes: ["postgres:/var/lib/postgresql"]
    secrets: [postgres_password]
    environment:
      POSTGRES_USER: musicbrainz
      POSTGRES_PASSWORD_FILE: /run/secrets/postgres_password
    healthcheck:
      # Over TCP, because the server that the image runs while it initializes has only a socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=musicbrainz]
      interval: 5s
      start_period: 60s

  rabbitmq:
    image: rabbitmq:4.2
    hostname: rabbitmq  # its data belongs to this name
    # The image takes no *_FILE variables.
    command:
      - sh
      - -c
      - RABBITMQ_DEFAULT_PASS="$$(cat /run/secrets/rabbitmq_password)" exec docker-entrypoint.sh rabbitmq-server
    restart: unless-stopped
    stop_grace_period: 60s
    ports: ["127.0.0.1:5672:5672"]
    volumes: ["rabbitmq:/var/lib/rabbitmq"]
    secrets: [rabbitmq_password]
    configs: [{source: rabbitmq, target: /etc/rabbitmq/conf.d/90-musicbrainz.conf}]
    environment:
      RABBITMQ_DEFAULT_USER: musicbrainz
    healthcheck:
      # Not rabbitmq-diagnostics: run as root before the server is up, it spoils the Erlang cookie.
      test: [CMD, bash, -c, "exec 3<>/dev/tcp/127.0.0.1/5672"]
      interval: 5s
      start_period: 60s

configs:
  rabbitmq:
    content: |
      max_message_size = 134217728

secrets:
  postgres_password: {file: secrets/postgres_password}
  rabbitmq_password: {file: secrets/rabbitmq_password}

volumes:
  postgres:
  rabbitmq:
