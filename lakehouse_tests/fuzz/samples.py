"""Sound values of every type, for the targets to start from."""

from lakehouse_tests.support.debezium import INT, TEN_MS, TEXT, decimal, timed, unscaled

UUID = "123e4567-e89b-12d3-a456-426614174000"
TEXTS = {
    "string": ["plain", "a,b", 'say "hi"', "two\nlines", "café"],
    "int": ["7", "-2147483648", "1,234,567", "(7)", "7.0"],
    "bigint": ["9007199254740993", "1e2"],
    "decimal(9,2)": ["12.50", "-0.1", "+1.25e+01", "12,5"],
    "decimal(38,18)": ["12345678901234567890.123456789012345678", "1e-18"],
    "float": ["0.5", "3.4e38", "-Infinity"],
    "double": ["+3.23800011e+01", "NaN", "1e-320"],
    "boolean": ["true", "N", "1"],
    "date": ["2024-06-12", "20240612", "Wed, June 12th, 2024", "0001-01-01", "13/04/2022", "infinity"],
    "time": ["09:05:00", "1:05:00.25 PM", "-838:59:59.000000"],
    "timestamp": ["2024-06-12 10:00:00.123456", "9999-12-31 23:59:59.9999999", "2024-06-12 12:30 AM", "0000-00-00"],
    "timestamptz": ["2024-06-12 12:00:00+02:00", "9999-12-31 23:00:00+00", "0001-01-01T05:53:28+05:53:28"],
    "uuid": [UUID],
    "binary": ["4869", "\\x4869"],
    "fixed(2)": ["0x4869"],
    "array<int>": ["[1, null]", "{1,NULL}", "[0:1]={1,2}"],
    "array<string>": [r'{a b,"c,\"d",NULL}', '[{"a": 1.10}, true]'],
    "array<array<timestamp>>": ['{{"2024-06-12 10:00:00"},{infinity}}'],
    "map<int,decimal(9,2)>": ['{"1": 1.25, "2": null}'],
    "struct<a:int,b:date>": ['{"a": 1, "B": "2024-06-12"}'],
}
# A column's type, its schema in Kafka Connect, and a value as Debezium writes it.
FIELDS = [
    ("string", TEXT, "café"),
    ("int", INT, 7),
    ("bigint", {"type": "int64"}, 2**40),
    ("float", {"type": "float"}, 0.5),
    ("boolean", {"type": "boolean"}, True),
    ("binary", {"type": "bytes"}, "SGk="),
    ("uuid", TEXT | {"name": "io.debezium.data.Uuid"}, UUID),
    ("decimal(9,2)", decimal(9, 2), unscaled(-125)),
    ("decimal(38,18)", decimal(65, 30), unscaled(125 * 10**29)),
    ("decimal(38,18)", {"type": "struct", "name": "VariableScaleDecimal"}, {"scale": 1, "value": unscaled(15)}),
    ("date", timed("Date", "int32"), 19886),
    ("time", timed("MicroTime"), 36_000_000_001),
    ("timestamp", timed("Timestamp"), TEN_MS),
    ("timestamp", timed("NanoTimestamp"), TEN_MS * 10**6),
    ("timestamptz", timed("ZonedTimestamp", "string"), "2024-06-12T10:00:00Z"),
    ("array<string>", {"type": "array", "items": TEXT}, ["a", None]),
    ("array<timestamp>", {"type": "array", "items": timed("Timestamp")}, [TEN_MS]),
    ("map<int,binary>", {"type": "map", "keys": INT, "values": {"type": "bytes"}}, [[1, "SGk="]]),
    ("struct<a:decimal(9,2)>", {"type": "struct", "fields": [{"field": "a", **decimal(9, 2)}]}, {"a": unscaled(5)}),
]
# The `source` block of each connector.
POSITIONS = [
    {"lsn": 99, "snapshot": "true"},
    {"file": "bin.000009", "pos": 900, "row": 3},
    {"commit_lsn": "0A:01", "change_lsn": "0a:02", "event_serial_no": 2},
    {"scn": "7", "commit_scn": "9"},
    {"ord": 2},
]
