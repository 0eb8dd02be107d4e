"""Between a definition and the readers: the shape that they are given, and the evidence in what they report."""

import re
from collections.abc import Sequence
from dataclasses import fields, replace

import pyarrow as pa

from lakehouse.columns.column_names import column_name
from lakehouse.columns.column_types import parse, spell
from lakehouse.config.base import with_environment
from lakehouse.errors import ConfigError
from lakehouse.formats.file_report import FileReport
from lakehouse.formats.masks import Masks
from lakehouse.formats.shape import Column, Settings, Shape
from lakehouse.model.definition import LoggedColumn, SourceType
from lakehouse.model.evidence import UNBOUNDED, FileColumn, Files, FileSchema
from lakehouse.replicate.logs import Log

TEXT_TYPE = re.compile(r"(?:\w*text|n?(?:var)?char)(?:\((?:(?P<length>\d+)|max)\))?")  # Oracle's has no empty value
SMALL_TEXT = 500
"""PostgreSQL moves a value out of its row from about 2 KB, and a character has up to four bytes."""


def shape_of(log: Log) -> Shape:
    """Return what a reader must know of the table: its columns, layouts and settings."""
    table, definition, masks = log.table, log.definition, masks_of(log)
    hints = table.source_schema.encodings
    given = {column_name(name): encoding for name, encoding in table.source.encodings.items()}
    columns = {
        name: Column(
            parse(column.type),
            parse(column.stated) if column.stated else None,
            given.get(column_name(name)) or column.encoding or hints.get(name),
            column.default,
            column.unknown_default,
        )
        for name, column in definition.columns.items()
    }
    # A value that is thrown away cannot be a fault as text. A hash is of the typed value, however that was spelt.
    columns |= dict.fromkeys(sorted(masks.columns - (masks.hashed_columns & columns.keys())), Column(pa.string()))
    older = [[table.renamed.get(name, name) for name in layout] for layout in table.source.older_layouts]
    if unknown := {name for layout in older for name in layout} - set(columns):
        raise ConfigError(f"{table.name}: `source.older_layouts` names `{min(unknown)}`. Add it to `columns`.")
    layouts = [*definition.layouts, *older]
    always = [name for name in table.columns if all(name in layout for layout in layouts)]
    settings = {field.name: getattr(table.source, field.name) for field in fields(Settings)}
    return Shape(
        table.name,
        columns,
        log.key,
        layouts,
        required=frozenset(always if table.declares_all_columns else log.key) - masks.excluded,
        log_only=frozenset({*definition.log_only, *definition.dropped, *masks.excluded}),
        renamed=table.renamed,
        settings=replace(Settings(**settings), extra_columns=tuple(table.source.extra_columns)),
        declared=None if table.declares_all_columns else frozenset(table.columns),
        confirmed=frozenset(
            name for name in columns if column_name(name) in given or columns[name].encoding == hints.get(name, "")
        ),
        never_null=_never_null(log),
        unsigned=frozenset(
            name
            for name, spelt in table.source_schema.definitions.items()
            if spelt == "bigint unsigned" and name in columns and not pa.types.is_integer(columns[name].type)
        ),
        refuses_changes=table.schema_changes == "refuse",
        # Where a database's tables share their events' files, a broken line may be another table's private row.
        partitions=table.source_schema.partitions,
        is_private=bool(masks.columns or definition.privacy.where)
        or bool(not table.database.declared_table and table.source.format == "debezium" and table.source.table),
    )


def _never_null(log: Log) -> dict[str, bool]:
    schema = log.table.source_schema
    texts = {
        name: TEXT_TYPE.fullmatch(schema.definitions.get(name, "")) for name in schema.not_null if name not in log.key
    }
    return {  # without a key, a delete must equal its insert
        name: bool(log.key)
        and (name in log.rules.keep_when_null or int(found["length"] or SMALL_TEXT + 1) > SMALL_TEXT)
        for name, found in texts.items()
        if found
    }


def types_read(log: Log, shape: Shape) -> dict[str, pa.DataType]:
    """Return the types of the rows that a reader gives for this shape."""
    return shape.types | dict.fromkeys(log.definition.privacy.hashed & shape.types.keys(), pa.string())


def masks_of(log: Log) -> Masks:
    privacy = log.definition.privacy
    secret = with_environment(log.table.mask_key or "") if privacy.key_digest else ""
    return Masks(frozenset(privacy.exclude_columns), privacy.mask, secret.encode())


def evidence_in(shape: Shape, reports: Sequence[FileReport], is_reload: bool = False) -> Files:
    """Return what these files showed of the columns. `shape` is what they were read with in the end."""
    read_as = {
        name: LoggedColumn(
            type=spell(column.type),
            stated=spell(column.stated) if column.stated else None,
            encoding=column.encoding,
            default=column.default,
            unknown_default=column.unknown_default,
        )
        for name, column in shape.columns.items()
    }
    return Files(list(map(_file_schema, reports)), read_as, is_reload)


def _file_schema(report: FileReport) -> FileSchema:
    first = report.first or ("", report.layouts[0] if report.layouts else ())
    return FileSchema(
        place=(report.latest_at, *report.place),
        order="" if report.is_load else report.delivery.order,
        columns={name: _file_column(report, name) for name in report.columns},
        layouts=report.layouts,
        first=((first[0], *report.place), first[1]),
        has_events=bool(report.latest_at),
        has_snapshot_rows=bool(report.snapshot_rows),
        has_upserts=report.has_upserts,
        has_zero_dates=bool(report.adjusted["zero_date"]),
        is_mysql=report.is_mysql,
    )


def _file_column(report: FileReport, name: str) -> FileColumn:
    seen = report.columns[name]
    spans = {
        SourceType(type=spell(kind), labels=labels, encoding=encoding): span
        for (kind, labels, encoding), span in seen.stated_at.items()
        if kind in seen.stated
    }
    if not spans:
        kinds = [UNBOUNDED] if seen.digits and not seen.stated else map(spell, seen.stated)
        types = (SourceType(type=kind, labels=seen.labels, encoding=seen.encoding) for kind in kinds)
        spans = dict.fromkeys(types, (report.latest_at, report.latest_at))
    by_last = sorted(spans.items(), key=lambda item: item[1][1])
    return FileColumn(
        types={kind: ((early, *report.place), (late, *report.place)) for kind, (early, late) in by_last},
        is_required=seen.is_required,
        longest=seen.longest,
        source_name=report.source_names.get(name, ""),
    )
