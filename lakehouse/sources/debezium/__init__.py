"""The reader of Debezium's JSON events."""
