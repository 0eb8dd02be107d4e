"""Seeded products and change batches, of the kind that the recipe gets right."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

CATEGORIES = np.array(["Books", "Cosmetic", "Electronics", "Food", "Furniture", "Garden", "Sports", "Toys"])
ROWS_PER_LOAD_FILE = 1_000_000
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
    """Writes a full load, then batches of 80% updates, 10% inserts and 10% deletes, each key at most once."""

    def __init__(self, folder: Path, rows: int):
        self.folder, self.random, self.batches = folder, np.random.default_rng(7), 0
        self.alive = np.ones(rows, bool)
        folder.mkdir(parents=True)
        self.load = []
        for number, first in enumerate(range(0, rows, ROWS_PER_LOAD_FILE), 1):
            ids = np.arange(first, min(first + ROWS_PER_LOAD_FILE, rows))
            times = START - self.random.integers(1, 86400 * 365, len(ids))
            self.load.append(self._write(f"LOAD{number:08X}.csv", np.full(len(ids), "I"), ids, times))

    def batch(self, changes: int, recent: bool = False) -> Path:
        """With `recent`, the keys come from the newest 2% of the table."""
        self.batches += 1
        tenth, total = changes // 10, len(self.alive)
        first = total - max(total // 50, 2 * changes) if recent else 0
        old = self.random.choice(first + np.flatnonzero(self.alive[first:]), changes - tenth, replace=False)
        self.alive[old[:tenth]] = False
        self.alive = np.append(self.alive, np.ones(tenth, bool))
        ops = np.repeat(["D", "U", "I"], [tenth, changes - 2 * tenth, tenth])
        times = START + self.batches * 60 + self.random.integers(0, 60, changes)
        ids = np.append(old, np.arange(total, total + tenth))
        return self._write(f"20240601-{self.batches:09}.csv", ops, ids, times)

    def _write(self, name, ops, ids, times) -> Path:
        names = pc.binary_join_element_wise("Product", pa.array(ids * 2654435761 % 2**32).cast(pa.string()), " ")
        columns = [ops, ids, CATEGORIES[ids * 7919 % 1009 % 8], names, self.random.integers(0, 1000, len(ids)), times]
        options = csv.WriteOptions(include_header=False, quoting_style="none")
        csv.write_csv(pa.table(columns, names=SCHEMA.names), self.folder / name, options)
        return self.folder / name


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
