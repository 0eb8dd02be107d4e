"""Spark and Iceberg: sessions, jars, catalogs, commits and retries, snapshots, maintenance. Nothing here knows CDC."""
