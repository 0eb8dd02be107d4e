"""Read DMS's CSV files, and the same as people save them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc

from lakehouse.errors import UnreadableFileError
from lakehouse.sources import changes, line_ends, text, values
from lakehouse.sources.dms import csv_headerless, csv_records, csv_sniff
from lakehouse.sources.dms.csv_layout import CsvLayout
from lakehouse.sources.reports import FileReport
from lakehouse.sources.shape import MAX_COLUMNS, Shape
from lakehouse.wording import counted


def read(stream: IO[bytes], shape: Shape, report: FileReport) -> Iterator[pa.RecordBatch]:
    """Yield the file's changes. Raises UnreadableFileError."""
    blocks = text.blocks(stream, shape.settings.encoding, shape.settings.delimiter)
    for block in blocks:
        samples = csv_sniff.samples(block, shape.settings.delimiter)
        if all(sample.rows for sample in samples):
            break
    else:
        return  # it has nothing but blank rows
    layouts = _sniff(samples, shape, report)
    rows = _after_header(layouts[0], chain([block], blocks))
    yield from read_records(csv_records.from_blocks(rows, layouts[0].dialect, _width(layouts)), layouts, shape, report)


def read_quarantined(
    layout: str, records: Sequence[tuple[int, str]], shape: Shape, report: FileReport
) -> Iterator[pa.RecordBatch]:
    """Yield the changes that quarantined rows spell, given their stored layout and each one's line and text."""
    stored = CsvLayout.from_json(layout)
    current = replace(stored, slots=tuple(name and shape.renamed.get(name, name) for name in stored.slots))
    batch = csv_records.from_texts(records, current.dialect, len(current.slots), shape.settings.encoding)
    return read_records([batch], [current], shape, report)


def _sniff(samples: Sequence[csv_sniff.Sample], shape: Shape, report: FileReport) -> list[CsvLayout]:
    """Return the layout that a header gives, or else those that the rows may be in."""
    if csv_sniff.usual_width(samples[0].rows) > MAX_COLUMNS + 1 + len(shape.log_only):
        raise UnreadableFileError(f"it has over {MAX_COLUMNS} columns, which is the limit")
    for sample in samples:
        if layout := csv_sniff.header_layout(sample, shape):
            changes.record_columns(report, dict.fromkeys(layout.columns))
            return [layout]
    return csv_headerless.likeliest_layouts(samples, shape, report)


def _after_header(layout: CsvLayout, blocks: Iterable[text.Block]) -> Iterator[text.Block]:
    line = layout.header_line
    for block in blocks:
        if block.first_line <= line:
            *skipped, rest = block.data.split(block.line_end, line - block.first_line + 1)
            header = line_ends.LF.join(part.lstrip(line_ends.CR) for part in skipped)
            # Rows would be skipped as a part of the header.
            line_ends.refuse_unquoted(line_ends.BARE_CR, header, layout.dialect.delimiter)
            block = block._replace(first_line=line + 1, data=rest)
        if block.data:
            yield block


def _width(layouts: Sequence[CsvLayout]) -> int:
    return max(len(layout.slots) for layout in layouts)


def read_records(
    batches: Iterable[pa.RecordBatch], layouts: Sequence[CsvLayout], shape: Shape, report: FileReport
) -> Iterator[pa.RecordBatch]:
    """Yield the changes in batches of records. While several layouts are in question, each batch tests them."""
    dialect, width = layouts[0].dialect, _width(layouts)
    for records in chain.from_iterable(changes.slices(batch, shape) for batch in batches):
        fields = csv_records.parse_fields(records, dialect, width, shape.settings.null_value)
        if layouts[0].shared:
            is_own = _is_for(shape.settings.table or shape.name, fields)
            records, fields = records.filter(is_own), [field.filter(is_own) for field in fields]
        if not len(records):
            continue
        if len(layouts) > 1:
            layouts = _still_fitting(layouts, records, fields, shape, report)
        changes.record_columns(report, dict.fromkeys(layouts[0].columns))
        yield _changes(records, fields, layouts[0], shape, report)


def _changes(
    records: pa.RecordBatch, fields: Sequence[pa.Array], layout: CsvLayout, shape: Shape, report: FileReport
) -> pa.RecordBatch:
    given = {name: fields[place] for name, place in layout.columns.items() if name in shape.columns}
    texts, unchanged = changes.take_unchanged(shape, given)
    point_is_ambiguous = layout.dialect.delimiter == ";"  # where semicolons separate, 1.234 may be a thousand
    columns = {
        name: values.parse(column, shape.columns[name].type, shape.settings, point_is_ambiguous)
        for name, column in texts.items()
    }
    return changes.assemble(
        shape,
        report,
        ops=pa.repeat("I", len(records)) if layout.op_at is None else fields[layout.op_at],
        lines=records["line"],
        columns=columns,
        raw=lambda rows: records["raw"].take(rows).to_pylist(),
        faults=_record_faults(records, fields, layout),
        layout=layout.to_json(),
        fields=unchanged,
    )


def _record_faults(records: pa.RecordBatch, fields: Sequence[pa.Array], layout: CsvLayout) -> dict[int, str]:
    """Return what is wrong with records as a whole. Each step overrules those before it."""
    faults = {}
    for place in layout.unnamed:
        for row in values.rows_where(pc.not_equal(pc.ascii_trim(fields[place], " "), "")):
            faults[row] = "it has a value beyond the named columns. Correct the row"
    widths, expected = records["width"].to_numpy(), len(layout.slots)
    for row in values.rows_where(pa.array((widths < layout.min_width) | (widths > expected))):
        faults[row] = f"it has {counted(widths[row], 'field')} where {expected} are expected. Correct the row"
    unreadable = values.rows_where(records["fault"].is_valid())
    return faults | dict(zip(unreadable, records["fault"].drop_null().to_pylist(), strict=True))


def _is_for(source_table: str, fields: Sequence[pa.Array]) -> pa.Array:
    """Return which rows of a shared file are this table's. One too broken to name a table is every table's."""
    schema, _, table = source_table.lower().rpartition(".")
    is_own = pc.equal(pc.utf8_lower(fields[1]), table)
    if schema:
        is_own = pc.and_kleene(is_own, pc.equal(pc.utf8_lower(fields[2]), schema))
    full_names = pc.utf8_lower(pc.binary_join_element_wise(fields[2], fields[1], "."))  # a name may have dots
    return pc.or_(is_own.fill_null(True), pc.equal(full_names, source_table.lower()).fill_null(False))


def _still_fitting(
    layouts: Sequence[CsvLayout], records: pa.RecordBatch, fields: Sequence[pa.Array], shape: Shape, report: FileReport
) -> list[CsvLayout]:
    """Return the layouts whose types fit these rows. Raises UnreadableFileError if they give different values."""
    trials = (_changes(records, fields, layout, shape, FileReport(report.path, report.is_load)) for layout in layouts)
    is_good = {layout: trial["_cdc_fault"].is_null() for layout, trial in zip(layouts, trials, strict=True)}
    most = max(mask.true_count for mask in is_good.values())
    fitting = [layout for layout in layouts if is_good[layout].true_count == most]
    # A few bad rows do not rule out the likeliest layout, because any file may have some.
    if layouts[0] not in fitting and is_good[layouts[0]].true_count * 2 > len(records):
        fitting.insert(0, layouts[0])
    for rival in fitting[1:]:
        readable = pc.or_(is_good[fitting[0]], is_good[rival])
        if _filled(fitting[0], fields, readable) != _filled(rival, fields, readable):
            raise csv_headerless.in_doubt(fitting[0], rival)
    return fitting


def _filled(layout: CsvLayout, fields: Sequence[pa.Array], rows: pa.Array) -> dict[str, pa.Array]:
    """Return these rows' texts, for each column that has any."""
    columns = {name: fields[place].filter(rows) for name, place in layout.columns.items()}
    return {name: texts for name, texts in columns.items() if texts.null_count < len(texts)}
