"""Prove that tables equal a real PostgreSQL and MySQL, as Debezium reports them.

`recorder` runs a seeded workload and saves what a Kafka S3 sink would have written. `check` replays such a recording
through the product, and needs no database. `python -m lakehouse_tests.databases` does both for many seeds.
"""
