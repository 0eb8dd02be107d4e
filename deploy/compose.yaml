# Dagster with PostgreSQL, on one machine. AWS credentials come from the machine's role.
name: lakehouse

x-dagster: &dagster
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  init: true
  restart: unless-stopped
  environment:
    LAKEHOUSE_CONFIG: ${LAKEHOUSE_CONFIG:?the s3:// address of lakehouse.yaml}
    AWS_DEFAULT_REGION: ${AWS_DEFAULT_REGION:?the region of the stack}
    DAGSTER_POSTGRES_URL: postgresql://dagster:${POSTGRES_PASSWORD:?letters and digits}@postgres:5432/dagster
  env_file:
    - {path: secrets.env, required: false}  # the variables that lakehouse.yaml refers to
  volumes:
    - logs:/var/lib/dagster/storage
  depends_on:
    postgres: {condition: service_healthy}

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: dagster
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?letters and digits}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, dagster]
      interval: 5s
      retries: 12

  webserver:
    <<: *dagster
    ports:
      - 127.0.0.1:3000:3000  # the UI has no login

  daemon:
    <<: *dagster
    command: [dagster-daemon, run, --module-name, lakehouse.definitions]

volumes:
  postgres:
  logs:
