"""A database as Debezium replicates it: a snapshot, and then one transfer whose two halves land apart."""

import json

SNAPSHOT_AT_MS, TRANSFER_AT_MS = 1_718_186_400_000, 1_718_186_460_000
TRANSFER = 741


def _file(topic: str, offset: int, *records: object) -> dict[str, str]:
    name = f"topics/bank.{topic}/partition=0/bank.{topic}+0+{offset:010}.json"
    return {name: "".join(f"{json.dumps(record)}\n" for record in records)}


def _snapshot(table: str, balance: int) -> dict[str, str]:
    source = {"table": table, "lsn": 1000, "ts_ms": SNAPSHOT_AT_MS, "snapshot": "last_in_data_collection"}
    return _file(f"public.{table}", 0, {"op": "r", "after": {"id": 1, "balance": balance}, "source": source})


def _half(table: str, balance: int, order: int) -> dict[str, str]:
    lsn = 2000 + order
    event = {
        "op": "u",
        "after": {"id": 1, "balance": balance},
        "source": {"table": table, "lsn": lsn, "ts_ms": TRANSFER_AT_MS},
        "transaction": {"id": f"{TRANSFER}:{lsn}", "total_order": order},
    }
    return _file(f"public.{table}", 1, event)


def _boundaries(*tables: str) -> dict[str, str]:
    counts = [{"data_collection": f"public.{table}", "event_count": 1} for table in tables]
    begin = {"status": "BEGIN", "id": f"{TRANSFER}:2000", "ts_ms": TRANSFER_AT_MS}
    end = {"status": "END", "id": f"{TRANSFER}:2003", "event_count": len(counts), "data_collections": counts}
    return _file("transaction", 0, begin, begin | end)


SNAPSHOT = _snapshot("checking", 500) | _snapshot("savings", 1000)
FIRST_HALF = _half("checking", 300, 1) | _boundaries("checking", "savings")
SECOND_HALF = _half("savings", 1200, 2)
