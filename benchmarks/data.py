"""Seeded products and change batches, of the kind that the recipe gets right."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

CATEGORIES = np.array(["Books", "Cosmetic", "Electronics", "Food", "Furniture", "Garden", "Sports", "Toys"])
ROWS_PER_LOAD_FILE = 1_000_000
RECENT_KEYS = 200_000
START = np.datetime64("2024-06-01T00:00:00")
SCHEMA = pa.schema(
    {
        "op": pa.string(),
        "product_id": pa.int64(),
        "category": pa.string(),
        "product_name": pa.string(),
        "quantity_available": pa.int64(),
        "last_update_time": pa.timestamp("us"),
    }
)


class Source:
    """Writes a full load, then batches of 80% updates, 10% inserts and 10% deletes, each key at most once.

    Its folder is named after its table.
    """

    def __init__(self, folder: Path, rows: int, table: str = "products"):
        self.folder, self.random, self.batches = folder / table, np.random.default_rng(7), 0
        self.alive = np.ones(rows, bool)
        self.folder.mkdir(parents=True)
        self.load = []
        step = min(ROWS_PER_LOAD_FILE, max(rows // 10, 20_000))
        for number, first in enumerate(range(0, rows, step), 1):
            ids = np.arange(first, min(first + step, rows))
            times = START - self.random.integers(1, 86400 * 365, len(ids))
            self.load.append(self.write(f"LOAD{number:08X}.csv", self._rows(np.full(len(ids), "I"), ids, times)))

    def batch(self, changes: int, recent: bool = False) -> Path:
        """With `recent`, the keys come from the newest 200,000, but for five old ones."""
        self.batches += 1
        tenth, total = changes // 10, len(self.alive)
        first = max(0, total - RECENT_KEYS) if recent else 0
        old = self.random.choice(first + np.flatnonzero(self.alive[first:]), changes - tenth, replace=False)
        if recent:
            old[-5:] = [key for key in self.random.choice(first, 50, replace=False) if self.alive[key]][:5]
        self.alive[old[:tenth]] = False
        self.alive = np.append(self.alive, np.ones(tenth, bool))
        ops = np.repeat(["D", "U", "I"], [tenth, changes - 2 * tenth, tenth])
        times = START + self.batches * 60 + self.random.integers(0, 60, changes)
        ids = np.append(old, np.arange(total, total + tenth))
        return self.write(f"20240601-{self.batches:09}.csv", self._rows(ops, ids, times))

    def churn(self, rounds: int) -> list[Path]:
        """Return files that each update every row, and so lengthen the log and not the table."""
        files = []
        for _ in range(rounds):
            self.batches += 1
            ids = np.flatnonzero(self.alive)
            rows = self._rows(np.full(len(ids), "U"), ids, np.full(len(ids), START + self.batches * 60))
            files.append(self.write(f"20240601-{self.batches:09}.csv", rows))
        return files

    def write(self, name: str, rows: pa.Table) -> Path:
        csv.write_csv(rows, self.folder / name, csv.WriteOptions(include_header=False, quoting_style="none"))
        return self.folder / name

    def _rows(self, ops, ids, times) -> pa.Table:
        names = pc.binary_join_element_wise("Product", pa.array(ids * 2654435761 % 2**32).cast(pa.string()), " ")
        categories = pa.array(CATEGORIES).take(ids * 7919 % 1009 % 8)
        return pa.table([ops, ids, categories, names, self.random.integers(0, 1000, len(ids)), times], SCHEMA.names)


class KeyOnlyDeletes(Source):
    def write(self, name: str, rows: pa.Table) -> Path:
        is_delete = pc.equal(rows["op"], "D")
        blanked = [pc.if_else(is_delete, None, column) for column in rows.columns[2:]]
        return super().write(name, pa.table([*rows.columns[:2], *blanked], SCHEMA.names))


class Debezium(Source):
    """The same changes, as PostgreSQL's connector writes them without schemas, in one Kafka partition."""

    offset = 0

    def write(self, name: str, rows: pa.Table) -> Path:
        is_snapshot, count = name.startswith("LOAD"), len(rows)
        micros = rows["last_update_time"].cast(pa.timestamp("us")).cast(pa.int64())
        row = _joined(
            *('{"product_id":', rows["product_id"], ',"category":"', rows["category"], '","product_name":"'),
            *(rows["product_name"], '","quantity_available":', rows["quantity_available"]),
            *(',"last_update_time":', micros, "}"),
        )
        marks = np.full(count, "true" if is_snapshot else "false", "U5")
        if is_snapshot and not self.offset:
            marks[0] = "first"
        if is_snapshot and self.offset + count == len(self.alive):
            marks[-1] = "last"
        millis = str((START + self.batches * 60).astype("datetime64[ms]").astype(int))
        lsn = "1000" if is_snapshot else pa.array(1001 + self.offset + np.arange(count))
        op = "r" if is_snapshot else pa.array(["c", "u", "d"]).take(pc.index_in(rows["op"], pa.array(["I", "U", "D"])))
        is_delete = pc.equal(rows["op"], "D")
        lines = _joined(
            *('{"before":', pc.if_else(is_delete, row, "null"), ',"after":', pc.if_else(is_delete, "null", row)),
            f',"source":{{"version":"3.2.0.Final","connector":"postgresql","name":"shop","ts_ms":{millis},"snapshot":"',
            *(pa.array(marks), f'","db":"shop","sequence":null,"ts_us":{millis}000,"ts_ns":{millis}000000,'),
            *('"schema":"public","table":"products","txId":770,"lsn":', lsn, ',"xmin":null},"transaction":null,"op":"'),
            *(op, f'","ts_ms":{millis},"ts_us":{millis}000,"ts_ns":{millis}000000}}\n'),
        )
        file = self.folder / f"shop.public.products+0+{self.offset:010}.json"
        file.write_text("".join(lines.to_pylist()))
        self.offset += count
        return file


def _joined(*parts):
    return pc.binary_join_element_wise(*(p if isinstance(p, str) else p.cast(pa.string()) for p in parts), "")


def read(files) -> pa.Table:
    options = {
        "read_options": csv.ReadOptions(column_names=SCHEMA.names),
        "convert_options": csv.ConvertOptions(column_types=SCHEMA),
    }
    return pa.concat_tables(csv.read_csv(file, **options) for file in files)


def checksum(rows: pa.Table) -> str:
    """Of every value, whatever the rows' order."""
    from pandas.util import hash_pandas_object

    columns = pa.schema(list(SCHEMA)[1:])
    parts = rows.select(columns.names).cast(columns).combine_chunks().to_batches(1_000_000)
    return f"{len(rows)}:{sum(int(hash_pandas_object(part.to_pandas(), index=False).sum()) for part in parts) % 2**64}"
