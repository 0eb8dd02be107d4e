"""Every target, by its name."""

from lakehouse_tests.fuzz import debezium, dms, parsers

TARGETS = {
    target.__name__: target
    for target in (
        *(dms.csv_file, dms.csv_record, dms.shared_file, dms.gzip_file, dms.parquet_file),
        *(debezium.json_file, debezium.json_event, debezium.kafka_records, debezium.avro_file),
        *(debezium.parquet_events, debezium.transaction_topic),
        *(parsers.value, parsers.schema_dump, parsers.first_look),
    )
}
