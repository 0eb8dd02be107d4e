"""Read landed files into one batch of change rows, and decide which files must be held."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import reduce
from typing import TYPE_CHECKING, NamedTuple

from lakehouse.errors import UnreadableFileError
from lakehouse.iceberg import failures, sql
from lakehouse.iceberg.lake import Lake
from lakehouse.sources import formats
from lakehouse.sources.changes import typed
from lakehouse.sources.layout import HOLD, Layout, Shape, url_key
from lakehouse.sources.listing import FULL_LOAD, LandedFile, Landing

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

logger = logging.getLogger(__name__)
NOT_PLAIN = "LAKEHOUSE_NOT_PLAIN"
# Faults of the file itself. Anything else, such as a network error, fails the run and holds nothing.
DAMAGED = re.compile(
    "Unexpected end of (input stream|ZLIB)|ZipException|incorrect (header|data) check|not a gzip file|gzip stream"
    "|invalid (distance|block|stored|code|literal)|ParquetDecodingException|PARQUET_TYPE_ILLEGAL"
    "|PARQUET_COLUMN_DATA_TYPE"
    "|CANNOT_READ_FILE_FOOTER|can not read class org.apache.parquet|could not decompress page|FAILED_TO_UNCOMPRESS"
    "|Too many bytes before (newline|delimiter)|READ_ANCIENT_DATETIME"
)
SNIFFING_THREADS = 8


class Sniffed(NamedTuple):
    file: LandedFile
    digest: str
    layout: Layout | None
    """None if the file is empty or held."""
    held_because: str | None = None


@dataclass
class Batch:
    shape: Shape
    """With the columns that these files add or widen."""
    parts: list[DataFrame] = field(default_factory=list)
    held: dict[str, str] = field(default_factory=dict)
    bad_rows: int = 0

    @property
    def rows(self) -> DataFrame:
        return reduce(lambda left, right: left.unionByName(right, allowMissingColumns=True), self.parts)


def sniff(landing: Landing, files: Sequence[LandedFile], shape: Shape) -> list[Sniffed]:
    def one(file: LandedFile) -> Sniffed | None:
        try:
            with landing.open(file) as stream:
                digest = landing.digest(file, stream)
                stream.seek(0)
                try:
                    return Sniffed(file, digest, formats.sniff(file, stream, shape))
                except UnreadableFileError as error:
                    return Sniffed(file, digest, None, str(error))
        except FileNotFoundError:
            return None
        except PermissionError:
            return Sniffed(file, "", None, "it cannot be opened. Give this user read access")

    with ThreadPoolExecutor(SNIFFING_THREADS) as pool:
        return [sniffed for sniffed in pool.map(one, files) if sniffed and landing.is_unchanged(sniffed.file)]


def read_plainly(lake: Lake, shape: Shape, sniffed: Sequence[Sniffed]) -> Batch | None:
    """Rows that are read as they are written, and fail the write at the first that is not plain."""
    batch = Batch(shape)
    for layout, group in _by_layout(sniffed).items():
        if not layout.is_plain or shape.table.source.decimal_mark == ",":
            return None
        fields = layout.fields(_records(lake, layout, group, careful=False), shape)
        if shape.extended(fields.types) is not shape:
            return None
        rows = typed(fields, shape, careful=False)
        checked = f"IF(_cdc_fault IS NULL, _cdc_op, raise_error('{NOT_PLAIN}')) AS _cdc_op"
        batch.parts.append(rows.selectExpr("* EXCEPT (_cdc_op)", checked))
    return batch


def needs_care(error: BaseException) -> bool:
    text = failures.full_text(error)
    return NOT_PLAIN in text or bool(DAMAGED.search(text))


def read_carefully(
    lake: Lake, shape: Shape, sniffed: Sequence[Sniffed], trusted: frozenset[str] = frozenset()
) -> Batch:
    """Rows with their faults. Files in `trusted` were taken before, so they are not held for having bad rows."""
    batch = Batch(shape)
    queue = list(_by_layout(sniffed).items())
    while queue:
        layout, group = queue.pop(0)
        try:
            add_records(batch, layout, _records(lake, layout, group, careful=True), trusted)
        except Exception as error:
            damage = DAMAGED.search(failures.full_text(error))
            if not (damage or isinstance(error, UnreadableFileError)):
                raise
            if len(group) > 1:  # halve until the file at fault stands alone
                queue += [(layout, group[: len(group) // 2]), (layout, group[len(group) // 2 :])]
            else:
                batch.held[group[0].file.path] = (
                    f"it is damaged ({damage[0]}). Deliver it again" if damage else str(error)
                )
    return batch


def add_records(batch: Batch, layout: Layout, records: DataFrame, trusted: frozenset[str]) -> None:
    records = records.selectExpr("*", f"{sql.text(formats.describe(layout))} AS _cdc_layout")
    fields = layout.fields(records, batch.shape)
    shape = allow_columns(batch.shape, fields.types)
    add_rows(batch, shape, typed(fields, shape, careful=True), trusted)


def allow_columns(shape: Shape, brought: Mapping[str, str]) -> Shape:
    extended = shape.extended(brought)
    if extended is not shape and shape.table.schema_changes == "refuse":
        name, kind = next(pair for pair in extended.columns.items() if pair not in shape.columns.items())
        raise UnreadableFileError(
            f"it brings `{name}` as {kind}, and `schema_changes` is refuse. Declare it in `columns`"
        )
    return extended


def add_rows(batch: Batch, shape: Shape, rows: DataFrame, trusted: frozenset[str]) -> None:
    """Add the rows of each file that is sound enough to take."""
    # Once only: what is judged here must be what is written.
    rows = rows.selectExpr(
        "* EXCEPT (_cdc_raw)", "IF(_cdc_fault IS NULL, NULL, _cdc_raw) AS _cdc_raw"
    ).localCheckpoint()
    first = "min(struct(_cdc_line AS line, _cdc_fault AS fault)) FILTER (WHERE _cdc_fault {})"
    holds = f"LIKE {sql.text(HOLD + '%')}"
    files = rows.groupBy("_cdc_file").agg(
        sql.column(rows, "count(*) AS total"),
        sql.column(rows, "count(_cdc_fault) AS bad"),
        sql.column(rows, f"{first.format('IS NOT NULL')} AS first"),
        sql.column(rows, f"{first.format(holds)} AS fatal"),
    )
    held, taken = {}, 0
    for file in files.collect():
        if file.fatal:
            held[file["_cdc_file"]] = f"line {file.fatal.line}: {file.fatal.fault.removeprefix(HOLD)}"
        elif file.bad * 2 > file.total and file["_cdc_file"] not in trusted:
            held[file["_cdc_file"]] = (
                f"{file.bad} of its {file.total} rows are bad. Line {file.first.line}: {file.first.fault}"
            )
        else:
            taken += 1
            batch.bad_rows += file.bad
    batch.held |= held
    if taken:
        batch.shape = shape
        batch.parts.append(rows.where(f"_cdc_file NOT IN ({sql.texts(held)})") if held else rows)


def _by_layout(sniffed: Sequence[Sniffed]) -> dict[Layout, list[Sniffed]]:
    groups: dict[Layout, list[Sniffed]] = {}
    for one in sniffed:
        if one.layout:
            groups.setdefault(one.layout, []).append(one)
    return groups


def file_columns(path: str, digest: str) -> list[str]:
    """What each row of one file records about it."""
    load = str(bool(FULL_LOAD.search(path))).lower()
    return [f"{sql.text(path)} AS _cdc_file", f"{sql.text(digest)} AS _cdc_digest", f"{load} AS _cdc_load"]


def _records(lake: Lake, layout: Layout, group: Sequence[Sniffed], careful: bool) -> DataFrame:
    records = layout.records(lake.spark, [one.file for one in group], careful)
    if len(group) == 1:  # the usual small batch, spared a join
        return records.selectExpr("*", *file_columns(group[0].file.path, group[0].digest))
    columns = {"_url": "string", "_path": "string", "_cdc_digest": "string", "_cdc_load": "boolean"}
    facts = [(url_key(file), file.path, digest, bool(FULL_LOAD.search(file.path))) for file, digest, *_ in group]
    joined = records.join(lake.spark.sql(sql.values(columns, facts)).hint("broadcast"), "_url", "left")
    return joined.selectExpr("*", "coalesce(_path, raise_error('Spark read an unlisted file: ' || _url)) AS _cdc_file")
