"""Debezium's events for the table of notes, each with a position and a commit time."""

import json

from lakehouse_tests.support.project import NOTES

DEBEZIUM = NOTES | {"source": {"format": "debezium"}}
PLACEHOLDER = "__debezium_unavailable_value"


def event(op, key, note, lsn, second, snapshot=None, **more):
    row = None if op == "t" else {"id": key, "note": note, **more}
    source = {"lsn": lsn, "ts_ms": 1718193600000 + 1000 * second, "snapshot": snapshot}
    return (
        json.dumps(
            {"op": op, "before": row if op == "d" else None, "after": None if op == "d" else row, "source": source}
        )
        + "\n"
    )


def sink_file(offset, partition=0):
    return f"partition={partition}/shop.notes+{partition}+{offset:010}.json"
