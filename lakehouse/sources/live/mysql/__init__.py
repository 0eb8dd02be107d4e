"""MySQL and MariaDB as a live source: Debezium's engine for the binlog, and plain queries for the rows."""
