"""Look for what an erase should have removed: by key through Spark, and by value in every file, without Iceberg."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import unquote_plus

import fastavro
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet

from lakehouse import meters
from lakehouse.errors import LakehouseError
from lakehouse.iceberg import purge, sql
from lakehouse.iceberg.snapshots import StoredTable
from lakehouse.operations.privacy.targets import PLACE, Target
from lakehouse.replicate.ingest import blanking
from lakehouse.wording import counted

MIN_LENGTH = 6
"""A shorter text would be found by chance."""
MAX_VALUES = 10_000
"""For each table."""


def telling_values(targets: Sequence[Target]) -> dict[str, str]:
    """Return each text that only the person's rows have in its column, with that column. Call this before erasing."""
    values, keys = dict[str, str](), set[str]()
    for target in targets:
        log = target.log
        if log.key:
            keys.update(value for key in target.every_key.collect() for value in key if isinstance(value, str))
        columns = [name for name in _erased_columns(target) if pa.types.is_string(log.columns[name])]
        if not columns:
            continue
        cells = f"explode(map({', '.join(f'{sql.text(name)}, string({sql.name(name)})' for name in columns)}))"
        changes, rows = target.every_change, target.rows
        own = changes.selectExpr(cells).union(rows.selectExpr(cells)).where(f"length(value) >= {MIN_LENGTH}")
        texts = own.distinct().limit(MAX_VALUES).selectExpr("*", "xxhash64(value) AS hash").collect()
        if not texts:
            continue
        # By their hashes, so that no statement quotes the texts.
        hashes = ", ".join(f"{row.hash}L" for row in texts)
        has_one = sql.any_of(f"xxhash64(string({sql.name(name)})) IN ({hashes})" for name in columns)
        others = log.rows().where(has_one).join(changes.hint("broadcast"), PLACE, "anti")
        if log.key:  # so that the search tells whether those were earlier keys
            others = others.join(target.unpaired_deletes, log.key, "anti")
        others = others.selectExpr(cells).union(target.other_rows.where(has_one).selectExpr(cells))
        shared = {row[0] for row in others.where(f"xxhash64(value) IN ({hashes})").select("value").distinct().collect()}
        values |= {row.value: f"{log.table.name}.{row.key}" for row in texts if row.value not in shared}
    return {value: column for value, column in values.items() if value not in keys}  # keys stay in the raw log


def require_gone(target: Target) -> None:
    """Raise if the raw log or the table has any value of the rows, as after a sync that ran meanwhile."""
    log = target.log
    # A row that is older than a column has its default, which is nobody's.
    columns = [name for name in _erased_columns(target) if not log.definition.columns[name].default_before]
    has_values = sql.any_of(f"{sql.name(name)} IS NOT NULL" for name in columns) if log.key else "true"
    places = {
        log.table.raw_log: target.changes.where(has_values),
        log.table.name: target.rows.where(has_values if target.columns else "true"),
    }
    for name, left in places.items():
        if not left.isEmpty():
            raise LakehouseError(f"{name} has erased values again. Stop its other writers, and run the erase again.")


def in_files(tables: Sequence[StoredTable], values: Mapping[str, str]) -> tuple[int, list[str]]:
    """Return how many files were searched, and each place that still has a value, without giving the value.

    This reads every file in the tables' folders, whether or not a snapshot refers to it.
    """
    folders, places = [(stored, *purge.files_of(stored)) for stored in (tables if values else ())], list[str]()
    with meters.measuring("Searching every file") as meter:
        meter.reach(0, sum(file.size for _, _, listed in folders for file in listed))
        for stored, files, listed in folders:
            found = Counter[str]()
            for file in listed:
                found.update(_in_file(files, file, values))
                meter.tally().add(file.size)
            places += [f"{stored.name}, {counted(count, 'file')}: {text}" for text, count in sorted(found.items())]
    return sum(len(listed) for _, _, listed in folders), places


def _in_file(files: Any, file: Any, values: Mapping[str, str]) -> set[str]:
    partitions = (unquote_plus(folder.partition("=")[2]) for folder in file.path.split("/")[:-1])
    hits = {value: "the folder's name" for value in partitions if value in values}
    try:
        with files.open_input_file(file.path) as stream:
            hits |= _in_rows(stream, values) if file.extension == "parquet" else _in_document(stream, values)
    except FileNotFoundError:  # it has just expired
        return set()
    except (pa.ArrowException, EOFError, ValueError):
        return {"half written, and not searched"}
    return {f"{place} has a value that was in {values[value]}" for value, place in hits.items()}


def _erased_columns(target: Target) -> Sequence[str]:
    return target.columns or blanking.value_columns(target.log)


def _in_rows(stream: Any, values: Collection[str]) -> dict[str, str]:
    """Match whole values, but for the text of a quarantined line."""
    file, wanted, hits = parquet.ParquetFile(stream), pa.array(values, pa.string()), dict[str, str]()
    texts = [column.name for column in file.schema_arrow if column.type in (pa.string(), pa.large_string())]
    texts += [column.name for column in file.schema_arrow if pa.types.is_dictionary(column.type)]
    for batch in file.iter_batches(columns=texts):
        meters.current().tally().add(rows=len(batch))
        for name in texts:
            cells = batch[name].cast(pa.string())
            found = cells.filter(pc.is_in(cells, wanted)).to_pylist()
            if name in ("raw", "reason", "held_because"):
                found += _within("\n".join(cells.drop_null().to_pylist()), values)
            hits |= dict.fromkeys(found, f"the column `{name}`")
    return hits


def _in_document(stream: Any, values: Collection[str]) -> dict[str, str]:
    """Manifests hold each column's bounds, and the totals of a report hold its groups."""
    is_avro = fastavro.is_avro(stream)
    stream.seek(0)
    leaves = set(_leaves(list(fastavro.reader(stream)))) if is_avro else set()
    text = "" if is_avro else stream.read().decode(errors="replace")
    found = [value for value in values if value in leaves or json.dumps(value, ensure_ascii=False) in text]
    return dict.fromkeys(found, "its metadata")


def _within(text: str, values: Collection[str]) -> list[str]:
    return [value for value in values if value in text]


def _leaves(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _leaves(part)
    elif isinstance(value, str | bytes):
        yield value if isinstance(value, str) else value.decode(errors="replace")
