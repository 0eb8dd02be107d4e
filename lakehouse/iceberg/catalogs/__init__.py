"""Catalogs. A new one needs its `properties` for Spark, and a way to read its `metadata` without Spark."""
