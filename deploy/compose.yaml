# From a database's URL to the Dagster UI, on one machine. It has never been built or started.
#   SOURCE_URL=postgresql://lake:secret@host.docker.internal/shop docker compose --file deploy/compose.yaml up
name: lakehouse

x-dagster: &dagster
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  init: true
  restart: unless-stopped
  environment:
    SOURCE_URL:
    LAKEHOUSE_CONFIG: ${LAKEHOUSE_CONFIG:-/home/lakehouse/lakehouse.yaml}  # or an s3:// address
    AWS_DEFAULT_REGION:  # credentials come from the machine's role
    DAGSTER_POSTGRES_URL: postgresql://dagster:${POSTGRES_PASSWORD:-dagster}@postgres:5432/dagster
  env_file:
    - {path: secrets.env, required: false}  # other variables that lakehouse.yaml refers to
  extra_hosts:
    - host.docker.internal:host-gateway
  volumes:
    - home:/home/lakehouse  # the warehouse, its catalog and Spark's jars
    - ./lakehouse.yaml:/home/lakehouse/lakehouse.yaml:ro
    - logs:/var/lib/dagster/storage
  depends_on:
    postgres: {condition: service_healthy}

services:
  postgres:  # Dagster's own, with no published port
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: dagster
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-dagster}  # letters and digits
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, dagster]
      interval: 5s
      retries: 12

  webserver:
    <<: *dagster
    depends_on: [daemon]  # two containers cannot fill a new volume at once
    ports:
      - 127.0.0.1:3000:3000  # the UI has no login

  daemon:
    <<: *dagster
    command: [dagster-daemon, run, --module-name, lakehouse.definitions]

volumes:
  home:
  postgres:
  logs:
