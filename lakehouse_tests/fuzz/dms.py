"""Targets for DMS's files: CSV, the CDC_TXN files that tables share, and Parquet."""

import csv
import gzip
import io
import re
from dataclasses import replace
from decimal import Decimal
from functools import partial

import pyarrow as pa
from pyarrow.parquet import write_table

from lakehouse.columns import column_types
from lakehouse.errors import UnreadableFileError
from lakehouse.formats.dms import cdc_txn
from lakehouse.formats.dms.csv import read_part
from lakehouse.formats.rendering import as_text
from lakehouse.formats.shape import Column
from lakehouse_tests.fuzz.intake import showing, small_blocks, take, take_from
from lakehouse_tests.fuzz.mutations import damaged, overwritten
from lakehouse_tests.fuzz.samples import TEXTS
from lakehouse_tests.support.reading import shape_of

KEYS = range(101, 109)
SHARED = "CDC_TXN-1.csv"
EXTREMES = [0, 1, -1, 86_400, 2**31 - 1, -(2**31), 2**31 - 2, 253_402_300_800, 2**62, 2**63 - 1, -(2**63)]
COUNTED_TYPES = [pa.int32(), pa.int64(), pa.uint64(), pa.float32(), pa.float64(), pa.date32(), pa.date64()]
COUNTED_TYPES += [
    pa.time32("ms"),
    pa.time64("us"),
    pa.time64("ns"),
    pa.duration("us"),
    pa.timestamp("ms", "Asia/Tokyo"),
]
COUNTED_TYPES += [pa.timestamp(unit) for unit in ("ms", "us", "ns")]


def any_table(chance, *leading, delimiter=","):
    """Return a table's columns and sound records. `leading` are the fields between the op and the key."""
    columns = {"id": "int"} | {name: chance.choice(list(TEXTS)) for name in "abc"[: chance.randint(1, 3)]}
    rows = ([key, *(chance.choice(TEXTS[kind]) for kind in list(columns.values())[1:])] for key in KEYS)
    end = chance.choice(["\n", "\r\n"])
    return columns, [_record([chance.choice("IUD"), *leading, *row], delimiter, end) for row in rows]


def any_csv(chance):
    """Return a CSV file with damage anywhere, and its table's columns."""
    delimiter = chance.choice(",,;\t|")
    columns, records = any_table(chance, delimiter=delimiter)
    header = chance.choice([b"", _record(["Op", *columns], delimiter), _record(["op", *columns, "New"], delimiter)])
    content = header + b"".join(records[: chance.choice([1, len(records)])])
    content = chance.choice([content, content.replace(b",", b", "), content.replace(b"\n", b"\r")])
    content = content.decode().encode(chance.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"]))
    return damaged(content, chance), columns


def csv_file(chance):
    """Damage anywhere, under any settings, never crashes."""
    content, columns = any_csv(chance)
    options = {
        "key": [],
        "older": [list(columns)[:-1]],
        "is_private": True,
        "delimiter": chance.choice(",;§ "),
        "encoding": chance.choice(["latin-1", "shift_jis", "utf-16", "utf-7"]),
        "null_value": "NULL",
        "unchanged_value": "plain",
        "date_order": "dmy",
        "decimal_mark": ",",
    }
    shape = shape_of(columns, **{name: value for name, value in options.items() if chance.random() < 0.15})
    if chance.random() < 0.2:  # a column that the file lacks, with a default that may not fit it
        added = Column(column_types.parse(chance.choice(list(TEXTS))), default=chance.choice(TEXTS[columns["a"]]))
        shape = replace(shape, columns={**shape.columns, "added": added})
    with small_blocks(chance):
        return take(content, shape, chance.choice(["a.csv", "a.csv", "LOAD1.csv", SHARED]))


def csv_record(chance):
    """Damage to one record neither loses nor changes another, and does not make that one vanish."""
    columns, records = any_table(chance)
    header = chance.choice([b"", _record(["Op", *columns])])
    with small_blocks(chance):
        return _damage_one(records, chance, lambda content: take(header + content, shape_of(columns), "a.csv"))


def shared_file(chance):
    """The same holds in a file that all tables share, unless the damage gives the record to another table."""
    columns, records = any_table(chance, "notes", "sales")
    shape = shape_of(columns, table="sales.notes")

    def take_part(content):
        try:
            with showing(content):
                pieces = list(cdc_txn.split(io.BytesIO(b"I,people,sales,1,a\n" + content)))
        except UnreadableFileError:
            return None
        own = [piece.records for piece in pieces if piece.table in ("sales.notes", cdc_txn.NO_TABLE)]
        with showing(content, shape):
            return take_from(partial(read_part, own, pieces[0].dialect), shape, SHARED)

    with small_blocks(chance):
        return _damage_one(records, chance, take_part, may_vanish=True)


def gzip_file(chance):
    """A damaged gzip file is held, or gives the same rows."""
    columns, records = any_table(chance)
    whole, shape = gzip.compress(b"".join(records), mtime=0), shape_of(columns)
    content = chance.choice([damaged, overwritten])(whole, chance)
    reading = take(content, shape, "a.csv.gz") if content.startswith(whole[:2]) else None  # else it is plain text
    with showing(content):
        assert not reading or _by_key(reading) == _by_key(take(whole, shape, "a.csv.gz"))
    return reading


def parquet_file(chance):
    """Values of any type go into a column of any type, and a damaged file is held or has all its rows."""
    values = _any_array(chance)
    file = io.BytesIO()
    columns = {
        "Op": ["I"] * len(values),
        "id": range(len(values)),
        chance.choice(["v", "v", "v", "new", "new", "_cdc_line", "_cdc_position"]): values,
    }
    write_table(
        pa.table(columns), file, compression=chance.choice(["none", "snappy"]), store_schema=chance.random() < 0.5
    )
    content = chance.choice([file.getvalue(), overwritten(file.getvalue(), chance)])
    shape = shape_of({"id": "int", "v": chance.choice(list(TEXTS))}, is_private=chance.random() < 0.2)
    with showing(values.type):
        if reading := take(content, replace(shape, required=frozenset()), "a.parquet"):
            assert reading.report.rows == len(values)
    return reading


def _any_array(chance):
    """Return four values of some Arrow type, such as no sound writer gives."""
    texts = [damaged(text.encode(), chance) for text in chance.choices(chance.choice(list(TEXTS.values())), k=3)]
    match chance.choice(["counted", "counted", "text", "bytes", "decimal", "list", "map", "struct"]):
        case "counted":
            kind = chance.choice(COUNTED_TYPES)
            counts = pa.array([*chance.choices(EXTREMES, k=3), None])
            return counts.cast(pa.int32() if kind.bit_width == 32 else pa.int64(), safe=False).view(kind)
        case "text":
            return pa.array([*texts, None]).view(pa.string())
        case "bytes":
            return pa.array([*texts, None])
        case "decimal":
            kind = chance.choice([pa.decimal128(38, 2), pa.decimal256(76, 30)])
            return pa.array([*map(Decimal, chance.choices(EXTREMES, k=3)), None], kind)
        case "list":
            return pa.ListArray.from_arrays([0, 2, 2, 3, 4], _any_array(chance))
        case "map":
            return pa.MapArray.from_arrays([0, 2, 2, 3, 4], chance.choices(["1", "01", "a"], k=4), _any_array(chance))
    return pa.StructArray.from_arrays(
        [_any_array(chance), pa.array(range(4))], chance.choices(["a", "A", "b", ""], k=2)
    )


def _record(fields, delimiter=",", end="\n"):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=end).writerow(fields)
    return text.getvalue().encode()


def _damage_one(records, chance, take_content, may_vanish=False):
    sound = _by_key(take_content(b"".join(records)))
    place = chance.randrange(len(records))
    broken = damaged(records[place].rstrip(b"\r\n"), chance) + b"\n"
    content = b"".join([*records[:place], broken, *records[place + 1 :]])
    if not (reading := take_content(content)):
        return None
    good, bad = _by_key(reading), "".join(raw or "" for (raw,) in reading.bad("_cdc_raw"))
    with showing(content, reading.shape):
        for key in set(KEYS) - {KEYS[place]}:
            assert sound[key][0] in good.get(key, ()) or f",{key}," in bad, f"the row {key} is lost or changed"
        if re.search(rb"\w", broken) and not may_vanish:
            assert reading.report.rows >= len(records) or reading.report.bad_rows, "the damaged row is lost"
    return reading


def _by_key(reading):
    """Return each key's good rows, as text, in which NaN equals NaN and a year may be one that Python lacks."""
    good = reading.table.filter(reading.table["_cdc_fault"].is_null())
    texts = (as_text(good[name].combine_chunks()).to_pylist() for name in ("_cdc_op", *reading.shape.table_columns))
    rows = {}
    for key, *row in zip(good["id"].to_pylist(), *texts, strict=True):
        rows.setdefault(key, []).append(row)
    return rows
