# Dagster with Lakehouse. Build it from the top of the repository: docker build --file deploy/Dockerfile .
FROM python:3.13-slim-bookworm

# Java is only for a project without a `runner`. Debian drops old versions of a package, so none is pinned.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends openjdk-17-jre-headless procps \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /src
COPY pyproject.toml constraints.txt README.md ./
COPY lakehouse lakehouse
# constraints.txt pins Dagster, and each dagster-postgres needs one exact Dagster.
# hadolint ignore=DL3013
RUN pip install --no-cache-dir --constraint constraints.txt ".[hive]" dagster-postgres \
    && useradd --create-home --uid 1000 lakehouse \
    && install --directory --owner lakehouse /var/lib/dagster /var/lib/dagster/storage

ENV DAGSTER_HOME=/var/lib/dagster DAGSTER_DISABLE_TELEMETRY=1
COPY deploy/dagster.yaml /var/lib/dagster/
USER 1000
WORKDIR /home/lakehouse
EXPOSE 3000
CMD ["dagster-webserver", "--module-name", "lakehouse.definitions", "--host", "0.0.0.0", "--port", "3000"]
