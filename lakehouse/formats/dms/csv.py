"""Read DMS's CSV files, and the same as people save them.

`csv_layout` works out how a file is written, and `csv_records` cuts it into fields, which get their types here.
"""

import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakehouse.columns.column_types import MAX_COLUMNS
from lakehouse.errors import UnreadableFileError
from lakehouse.formats import change_batches, file_names, text, values
from lakehouse.formats.buffering import Spool, in_parallel
from lakehouse.formats.dms import cdc_txn, csv_layout, csv_records, limits
from lakehouse.formats.dms.csv_layout import CsvLayout
from lakehouse.formats.dms.csv_records import Dialect
from lakehouse.formats.file_report import ColumnStats, FileReport
from lakehouse.formats.shape import Shape
from lakehouse.wording import counted

NULL_WORDS = ("NULL", "\\N")
"""DMS's guide says that null is `NULL`, and most files have an empty field. In a text column the word may be a value,
but in any other it cannot be. So such a column shows what the files do, and keeps the word as its encoding."""
SMALL_FILE_BYTES = 32 * 1024


def read(stream: IO[bytes], shape: Shape, report: FileReport) -> Iterator[pa.RecordBatch]:
    """Yield the file's changes. Raises UnreadableFileError."""
    if file_names.TRANSACTIONS.search(report.path):
        yield from _read_shared(stream, shape, report)
        return
    layouts, head, rest = _start(stream, shape, report)
    if layouts:
        batches = csv_records.from_blocks(chain([head], rest), layouts[0].dialect)
        yield from _read_records((_rows(batch, layouts[0], shape) for batch in batches), layouts, shape, report)


def read_together(contents: Sequence[bytes], shape: Shape, reports: Sequence[FileReport]) -> pa.RecordBatch | None:
    """Return the changes of small files as one batch, which takes little longer than one file's. Fills in the reports.

    They must be written alike, and have rows of which there is nothing to report but their number. If not, this returns
    None or raises UnreadableFileError. The reports are then void, and each file must be read by itself.
    """
    kinds, bodies = set[tuple[CsvLayout, bool]](), list[bytes]()
    for content, report in zip(contents, reports, strict=True):
        layouts, head, rest = _start(io.BytesIO(content), shape, report)
        kinds.update((layout, report.is_load) for layout in layouts)
        if not layouts or len(kinds) > 1 or len(head.data) > SMALL_FILE_BYTES or next(rest, None):
            return None
        bodies.append(head.data if head.data.endswith(b"\n") else head.data + b"\n")
    (layout, is_load), firsts = kinds.pop(), np.cumsum([0, *(len(body.splitlines()) for body in bodies[:-1])])
    (records,) = csv_records.from_blocks([text.Block(0, b"".join(bodies))], layout.dialect)
    rows, joint, batches = _rows(records, layout, shape), FileReport("", is_load), []
    # Otherwise a quote that one file leaves open may have been closed by the next.
    if records["fault"].null_count < len(records) or not np.isin(firsts, rows["line"].to_numpy()).all():
        return None
    for batch in _read_records([rows], [layout], shape, joint):
        if joint.bad_rows or joint.adjusted or any(stats != ColumnStats() for stats in joint.columns.values()):
            return None
        batches.append(batch)
    changes, lines = pa.concat_batches(batches), rows["line"].to_numpy()
    counts = np.diff(np.searchsorted(lines, firsts), append=len(lines))
    for report, count in zip(reports, counts.tolist(), strict=True):
        report.rows, report.columns, report.layouts = count, joint.columns, joint.layouts
    own_lines = pa.array(lines - np.repeat(firsts, counts) + layout.header_line + 1)
    return changes.set_column(changes.schema.get_field_index("_cdc_line"), "_cdc_line", own_lines)


def read_part(
    batches: Iterable[pa.RecordBatch], dialect: Dialect, shape: Shape, report: FileReport
) -> Iterator[pa.RecordBatch]:
    """Yield the changes in one table's records of a CDC_TXN file. Raises UnreadableFileError."""
    rest, head, rows = iter(batches), [], list[csv_layout.Row]()
    for records in rest:
        head.append(records)
        rows += cdc_txn.first_rows(records, dialect, csv_layout.SAMPLE_ROWS - len(rows))
        if len(rows) >= csv_layout.SAMPLE_ROWS:
            break
    if head:
        layouts = csv_layout.likeliest_layouts([csv_layout.Sample(dialect, rows)], shape, report)
        yield from _read_records(chain(head, rest), layouts, shape, report)


def read_quarantined(
    layout: str, records: Sequence[tuple[int, str]], shape: Shape, report: FileReport
) -> Iterator[pa.RecordBatch]:
    """Yield the changes that quarantined rows spell, given their stored layout and each one's line and text."""
    stored = CsvLayout.from_json(layout)
    current = replace(stored, slots=tuple(name and shape.renamed.get(name, name) for name in stored.slots))
    return _read_records([csv_records.from_texts(records, current.dialect)], [current], shape, report)


def _read_shared(stream: IO[bytes], shape: Shape, report: FileReport) -> Iterator[pa.RecordBatch]:
    """Yield the table's changes in a CDC_TXN file that is not split for a whole database."""
    settings, parts, tables = shape.settings, cdc_txn.Parts(Spool()), cdc_txn.source_names(shape)
    pieces = cdc_txn.split(stream, settings.delimiter, settings.encoding, settings.trusts_quotes(report.path))
    parts.gather(pieces, lambda name: any(cdc_txn.may_be(table, name) for table in tables))
    return read_part(parts.of_table(shape), parts.dialect, shape, report)


def _start(
    stream: IO[bytes], shape: Shape, report: FileReport
) -> tuple[list[CsvLayout], text.Block, Iterator[text.Block]]:
    """Return the layouts that the file may be in, its first block without any header, and its other blocks."""
    samples, blocks = csv_layout.peek(text.blocks(stream, shape.settings.encoding), shape.settings.delimiter)
    head = next(blocks)
    layouts = _sniff(samples, head, shape, report)
    if layouts and (skipped := layouts[0].header_line):
        head = text.Block(skipped + 1, b"".join(head.lines()[skipped:]))
    return layouts, head, blocks


def _sniff(samples: Sequence[csv_layout.Sample], head: text.Block, shape: Shape, report: FileReport) -> list[CsvLayout]:
    """Return the layout that a header gives, or else those that the rows may be in."""
    if blank := [sample.dialect for sample in samples if not sample.rows]:  # at most, it has rows of nulls
        return [CsvLayout(blank[0], tuple(order), None, len(order)) for order in shape.layouts[:1]]
    if csv_layout.usual_width(samples[0].rows) > MAX_COLUMNS + 1 + len(shape.log_only):
        raise UnreadableFileError(f"it has over {MAX_COLUMNS} columns, which is the limit")
    for sample in samples:
        if layout := csv_layout.header_layout(sample, shape, report.is_load):
            change_batches.record_columns(report, dict.fromkeys(layout.columns))
            report.source_names.update(zip(layout.slots, dict(sample.rows)[layout.header_line], strict=False))
            is_spaced = f"{layout.dialect.delimiter} ".encode() in head.lines()[layout.header_line - 1]
            return [_padded_only_if(is_spaced, layout)]
    layouts = csv_layout.likeliest_layouts(samples, shape, report)
    # Texts may all start with a space in the source, but not a key, a number or a time.
    later = filter(None, layouts[0].slots[1 : layouts[0].min_width])
    is_spaced = any(name in shape.key or shape.columns[name].type != pa.string() for name in later)
    return [_padded_only_if(is_spaced, layout) for layout in layouts]


def _padded_only_if(is_spaced: bool, layout: CsvLayout) -> CsvLayout:
    return layout if is_spaced else replace(layout, dialect=Dialect(layout.dialect.delimiter))


def _rows(records: pa.RecordBatch, layout: CsvLayout, shape: Shape) -> pa.RecordBatch:
    """Return the records without the blank ones, unless the table can have such a row."""
    is_row = csv_records.has_text(records, layout.dialect)
    if is_row.false_count and layout.op_at is None:
        may_be_row = pc.greater_equal(records["width"], layout.min_width)
        if shape.key:  # which cannot be null, but may be an empty text
            may_be_row = pc.and_(may_be_row, pc.match_substring(records["raw"], '"'))
        is_row = pc.or_(is_row, may_be_row)
    return records.filter(is_row) if is_row.false_count else records


def _read_records(
    batches: Iterable[pa.RecordBatch], layouts: Sequence[CsvLayout], shape: Shape, report: FileReport
) -> Iterator[pa.RecordBatch]:
    """Yield the changes in batches of records. While several layouts are in question, each batch tests them."""
    dialect, width = layouts[0].dialect, max(len(layout.slots) for layout in layouts)
    starts_with_op = layouts[0].op_at == 0 and not layouts[0].shared  # a shared file was tested as it was split
    guards_masks = shape.is_private and starts_with_op and not shape.settings.trusts_quotes(report.path)

    def parsed(records: pa.RecordBatch) -> tuple[pa.RecordBatch, list[pa.Array]]:
        if guards_masks:
            csv_records.refuse_swallowed_changes(records, dialect, leading_fields=2)
        return records, csv_records.parse_fields(records, dialect, width, _null_spellings(shape))

    for records, fields in in_parallel(parsed, (part for one in batches for part in change_batches.slices(one, shape))):
        if len(layouts) > 1:
            layouts = _still_fitting(layouts, records, fields, shape, report)
        change_batches.record_columns(report, dict.fromkeys(layouts[0].columns))
        _note_null_words({name: fields[place] for name, place in layouts[0].columns.items()}, shape, report)
        yield _changes(records, fields, layouts[0], shape, report)


def _changes(
    records: pa.RecordBatch, fields: Sequence[pa.Array], layout: CsvLayout, shape: Shape, report: FileReport
) -> pa.RecordBatch:
    faults, raw = _record_faults(records, fields, layout), records["raw"]
    if layout.shared and faults:  # a row that is too wide may have run into the next, which may be another table's
        is_whole = change_batches.spread(list(faults.values()), list(faults), len(records)).is_null()
        raw, fields = pc.if_else(is_whole, raw, None), [pc.if_else(is_whole, field, None) for field in fields]
    given = {name: fields[place] for name, place in layout.columns.items() if name in shape.columns}
    ops = pa.repeat("I", len(records)) if layout.op_at is None else fields[layout.op_at]
    texts, unchanged = change_batches.take_unchanged(shape, _as_empty_texts(given, ops, shape))
    point_is_ambiguous = layout.dialect.delimiter == ";"  # where semicolons separate, 1.234 may be a thousand
    columns = {
        name: values.parse(column, shape.columns[name].type, shape.settings, point_is_ambiguous)
        for name, column in texts.items()
    }
    limits.note(columns, report)
    return change_batches.assemble(
        shape,
        report,
        ops=ops,
        lines=records["line"],
        columns=columns,
        raw=lambda rows: raw.take(rows).to_pylist(),
        faults=faults,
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
            raise csv_layout.in_doubt(fitting[0], rival)
    return fitting


def _filled(layout: CsvLayout, fields: Sequence[pa.Array], rows: pa.Array) -> dict[str, pa.Array]:
    """Return these rows' texts, for each column that has any."""
    columns = {name: fields[place].filter(rows) for name, place in layout.columns.items()}
    return {name: texts for name, texts in columns.items() if texts.null_count < len(texts)}


def _null_spellings(shape: Shape) -> list[str]:
    """Return the unquoted fields that are null in any column."""
    if shape.settings.null_value is not None:
        return [shape.settings.null_value]
    return ["", *{column.encoding for column in shape.columns.values() if column.encoding in NULL_WORDS}]


def _as_empty_texts(fields: Mapping[str, pa.Array], ops: pa.Array, shape: Shape) -> dict[str, pa.Array]:
    """Return the fields with the empty text for each null that a NOT NULL column cannot have meant."""
    filled = dict(fields)
    for name in shape.never_null.keys() & fields.keys() if _null_spellings(shape) == [""] else ():
        if fields[name].null_count and shape.types.get(name) == pa.string():
            is_whole = pc.match_substring_regex(
                ops, r"^\s*i" if shape.never_null[name] else r"^\s*[iud]", ignore_case=True
            )
            filled[name] = pc.if_else(is_whole.fill_null(True), fields[name].fill_null(""), fields[name])
    return filled


def _note_null_words(fields: Mapping[str, pa.Array], shape: Shape, report: FileReport) -> None:
    """Note in the report which columns have a word that can only be null, if the table has text to mistake it for."""
    typed = [name for name in fields if name in shape.columns and shape.columns[name].type != pa.string()]
    if shape.settings.null_value is None and fields.keys() - {*typed, *shape.key, *shape.log_only}:
        for name in typed:
            for word in NULL_WORDS:
                if pc.equal(fields[name], word).true_count:
                    report.columns[name].encoding = word
