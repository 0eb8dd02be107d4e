"""Catalogs. A new one needs its `properties` for Spark, and a `Directory` that finds its tables without Spark."""
