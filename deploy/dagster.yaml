# A production Dagster instance. It needs the dagster-postgres package.
storage:
  postgres:
    postgres_url:
      env: DAGSTER_POSTGRES_URL

concurrency:
  runs:
    max_concurrent_runs: 8
  pools:
    # One run at a time writes a table. Correctness does not depend on it.
    default_limit: 1
    granularity: run

run_monitoring:
  enabled: true
  # A run whose machine was lost holds its table's pool until this passes, or until it is terminated in the UI.
  max_runtime_seconds: 21600

sensors:
  use_threads: true
  num_workers: 8

retention:
  sensor:
    purge_after_days:
      skipped: 1

telemetry:
  enabled: false
