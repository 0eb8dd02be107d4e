"""Seeded products and change batches, of the kind that the recipe gets right, and the rows that they must leave."""

import os
import time
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

CATEGORIES = np.array(["Books", "Cosmetic", "Electronics", "Food", "Furniture", "Garden", "Sports", "Toys"])
START = np.datetime64("2024-06-01T00:00:00")
SETTLED_SECONDS = 2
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
    """A table that writes its full load, and then batches with each key at most once, to a folder of its name."""

    def __init__(self, folder: Path, rows: int, table: str = "products", load_files: int = 10):
        self.table, self.folder, self.random, self.batches = table, folder / table, np.random.default_rng(7), 0
        self.alive, self.quantities = np.ones(rows, bool), self.random.integers(0, 1000, rows)
        self.times = START - self.random.integers(1, 86400 * 365, rows)
        self.folder.mkdir(parents=True)
        self.load = [
            self.write(f"LOAD{number:08X}.csv", self._changes(np.full(len(ids), "I"), ids))
            for number, ids in enumerate(np.array_split(np.arange(rows), load_files), 1)
        ]

    def batch(self, count: int) -> Path:
        """Write a file of 80% updates, 10% inserts and 10% deletes."""
        return self.file_of(self.mixed(count))

    def mixed(self, count: int) -> pa.Table:
        tenth = max(1, count // 10)
        return self.change(deletes=tenth, updates=count - 2 * tenth, inserts=tenth)

    def change(self, deletes: int = 0, updates: int = 0, inserts: int = 0) -> pa.Table:
        """Change rows that are spread evenly over the table, and return the changes."""
        self.batches += 1
        old = self.random.choice(np.flatnonzero(self.alive), deletes + updates, replace=False)
        ids = np.append(old, len(self.alive) + np.arange(inserts))
        self.alive = np.append(self.alive, np.ones(inserts, bool))
        self.quantities, self.times = (np.resize(one, len(self.alive)) for one in (self.quantities, self.times))
        self.alive[ids[:deletes]] = False
        self.quantities[ids[deletes:]] = self.random.integers(0, 1000, updates + inserts)
        self.times[ids[deletes:]] = START + self.batches * 60 + self.random.integers(0, 60, updates + inserts)
        return self._changes(np.repeat(["D", "U", "I"], [deletes, updates, inserts]), ids)

    def erase(self) -> str:
        """Return a key to erase, whose row is no longer expected."""
        key = self.random.choice(np.flatnonzero(self.alive))
        self.alive[key] = False
        return str(key)

    def rows(self) -> pa.Table:
        """Return what the table holds now."""
        return self._rows(np.flatnonzero(self.alive))

    def file_of(self, changes: pa.Table) -> Path:
        return self.write(f"20240601-{self.batches:09}.csv", changes)

    def write(self, name: str, changes: pa.Table) -> Path:
        """Write a file, and date it back, so that no sync waits for it to settle."""
        file = self._write(name, changes)
        os.utime(file, (time.time() - SETTLED_SECONDS,) * 2)
        return file

    def _write(self, name: str, changes: pa.Table) -> Path:
        csv.write_csv(changes, self.folder / name, csv.WriteOptions(include_header=False, quoting_style="none"))
        return self.folder / name

    def _changes(self, ops: np.ndarray, ids: np.ndarray) -> pa.Table:
        self.times[ids[ops == "D"]] = START + self.batches * 60
        return self._rows(ids).add_column(0, "op", pa.array(ops))

    def _rows(self, ids: np.ndarray) -> pa.Table:
        names = _joined("Product ", pa.array(ids * 2654435761 % 2**32))
        categories = pa.array(CATEGORIES).take(ids * 7919 % 1009 % 8)
        return pa.table([ids, categories, names, self.quantities[ids], self.times[ids]], SCHEMA.names[1:])


class Keyless(Source):
    """A delete carries its row as it was."""

    def _changes(self, ops: np.ndarray, ids: np.ndarray) -> pa.Table:
        return self._rows(ids).add_column(0, "op", pa.array(ops))


class UuidKeys(Source):
    def _rows(self, ids: np.ndarray) -> pa.Table:
        keys = query("SELECT md5(id::VARCHAR)::UUID::VARCHAR FROM ids", ids=pa.table({"id": ids}))[0]
        return super()._rows(ids).set_column(0, "product_id", keys)


class Debezium(Source):
    """The same changes, as PostgreSQL's connector writes them without schemas, in one Kafka partition."""

    offset = 0

    def _write(self, name: str, rows: pa.Table) -> Path:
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


def query(sql: str, **tables: pa.Table) -> pa.Table:
    with duckdb.connect() as connection:
        for name, rows in tables.items():
            connection.register(name, rows)
        return connection.sql(sql).to_arrow_table()


def checksum(rows: pa.Table, schema: pa.Schema) -> str:
    """Return the count and a hash of every value in these columns, whatever the rows' order."""
    sql = f"SELECT count(*) || ':' || sum(hash({', '.join(schema.names)})) FROM found"
    return query(sql, found=rows.select(schema.names).cast(schema))[0][0].as_py()
