"""The pipeline as a Glue or EMR Serverless job: its bundle, what it does alone, and what it does for Dagster."""
