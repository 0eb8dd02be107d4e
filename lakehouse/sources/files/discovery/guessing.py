"""Guess a table's columns, types and key from samples of its files, for `init`."""

import base64
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations, pairwise
from typing import Any, NamedTuple

from lakehouse.columns import column_types
from lakehouse.columns.column_names import column_name, column_names
from lakehouse.formats import shape_inference
from lakehouse.formats.debezium import json_values, scalars
from lakehouse.formats.debezium.decoding import Placeholder
from lakehouse.formats.debezium.events import Event
from lakehouse.formats.debezium.files import OPS
from lakehouse.formats.debezium.json_values import Number
from lakehouse.sources.files.discovery.sampling import UNDECLARED, EventSample, FileSample

Values = dict[str, list[str | None]]
COMMIT_TIME_NAMES = re.compile(r"dms|commit|cdc|transact|ar_h_|^timestamp$|^ts$")

MAX_KEY_COLUMNS = 3
# What PostgreSQL's deletes have in NOT NULL columns beside the key. `AA==` is a zero in base64.
# Samples are text, so this is looser than the reader's FILLERS, which must not take a text key of "0" for one.
FILLER = re.compile(r"(?i)|0(\.0*)?|false|AA==|\[\]|\{\}|[0-]{36}|00:00:00Z?|1970-01-01([ T]00:00:00[0.]*)?Z?")
LIKE_AN_ID = re.compile(r"(^|_)(id|key|code|no|number)$")

DAY = r"\d{4}-\d\d-\d\d"
LOCAL_MOMENT = rf"{DAY}[ T]\d\d:\d\d:\d\d(\.\d{{1,9}})?"
ZONE = r"(Z|[+-]\d\d(:?\d\d)?)"
MOMENT = f"{LOCAL_MOMENT}{ZONE}?"
WHOLE = r"-?(0|[1-9]\d*)"  # 007 is a code
BASE64 = r"([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=|[A-Za-z0-9+/]{4})"
ENDS_OF_TIME = ("infinity", "-infinity")

MONEY_NAME = re.compile(r"price|amount|total|cost|salary|balance|revenue|(^|_)(fee|tax|rate|pay)(_|$)")
MOMENT_NAME = re.compile(r"(^|_)(at|on|ts|date|time|datetime|timestamp|created|updated|modified)$")
DAY_NAME = re.compile(r"(^|_)(on|date|dob|birthday)$")
GUESSED_SCALE = 2
BASE64_DECIMAL = f"decimal(38,{GUESSED_SCALE})"
LONGEST_BASE64_DECIMAL = 16  # 12 bytes; a UUID or a hash has more
DOUBLE_DIGITS = 17


@dataclass
class Guess:
    """What `init` has made of one table's files."""

    columns: dict[str, str]
    """Each column's type, as a configuration spells it."""
    stated: set[str]
    """Columns whose type the files state."""
    notes: dict[str, str] = field(default_factory=dict)
    """What a column's guessed type rests on, where that is not plain."""
    unknown_scales: list[str] = field(default_factory=list)
    """Decimals whose point the events do not place."""
    key: list[str] = field(default_factory=list)
    key_reason: str = ""
    is_key_stated: bool = False
    is_named: bool = True
    is_debezium: bool = False
    timestamp_column: str | None = None
    extra_columns: dict[str, str] = field(default_factory=dict)
    previous_key: list[str] = field(default_factory=list)
    sequence_by: str | None = None
    older_layouts: list[list[str]] = field(default_factory=list)
    null_value: str | None = None
    dropped: list[str] = field(default_factory=list)
    """Columns that only older events have."""
    perhaps_renamed: dict[str, str] = field(default_factory=dict)
    """Dropped columns, each with the new column that stands in its place."""


class SampledChange(NamedTuple):
    """One row of a sample, from which a key is guessed."""

    op: str
    row: Mapping[str, str | None]
    is_loaded: bool
    """Whether it is from the first full load or snapshot, in which no key repeats."""


def guess_from_rows(samples: Sequence[FileSample]) -> Guess:
    """Return the table that the samples show. They are in file order, and each has rows."""
    own = {name: column for sample in samples for name, column in column_names(sample.names or ()).items()}
    named = [[own[name] for name in sample.names] for sample in samples if sample.names]
    width = max(len(sample.rows[0]) for sample in samples)
    names = list(dict.fromkeys(name for layout in named for name in layout))
    names += [f"column_{index + 1}" for index in range(len(names), width)]
    layouts = [[own[n] for n in s.names] if s.names else names[: len(s.rows[0])] for s in samples]
    changes = [
        SampledChange(op, dict(zip(layout, row, strict=True)), sample.is_load)
        for sample, layout in zip(samples, layouts, strict=True)
        for op, row in zip(sample.ops, sample.rows, strict=True)
    ]
    stated = {own[name]: kind for sample in samples for name, kind in sample.types.items() if name in own}
    guess = Guess({}, set(stated), is_named=bool(named))
    if any(_spells_null([change.row.get(name) for change in changes]) for name in names if name not in stated):
        guess.null_value = "NULL"
        changes = [
            change._replace(row={name: value for name, value in change.row.items() if value != "NULL"})
            for change in changes
        ]
    values = {name: [change.row.get(name) for change in changes] for name in names}
    guess.columns = {name: stated.get(name) or _type_of_texts(values[name]) for name in names}
    _find_dms_columns(guess, values)
    guess.key, guess.key_reason = _guess_key(list(guess.columns), changes)
    if all(f"bi_{name}" in guess.extra_columns for name in guess.key):
        guess.previous_key = [f"bi_{name}" for name in guess.key]
    distinct = dict.fromkeys(tuple(name for name in layout if name in guess.columns) for layout in layouts)
    guess.older_layouts = [list(layout) for layout in distinct if len(layout) < len(guess.columns)]
    return guess


def guess_from_events(samples: Sequence[EventSample], stated_key: Sequence[str] | None) -> Guess:
    """Return the table that the samples show. Each has events. `stated_key` is that of the sink's key files."""
    samples = sorted(samples, key=lambda sample: sample.committed_at)  # names do not order Kafka's partitions
    reports = [sample.report for sample in samples]
    found = [event for sample in samples for event in sample.events]
    inferred = shape_inference.infer_shape(UNDECLARED, reports).shape
    is_documents = any(event.is_document for event in found)
    key = [json_values.DOCUMENT_ID] if is_documents else [column_name(field) for field in stated_key or ()]

    guess = Guess({}, set(), is_debezium=True)
    layouts = [layout for report in reports for layout in report.layouts]
    names = list(dict.fromkeys([*(layouts[-1] if layouts else inferred.columns), *key]))
    guess.dropped = [name for name in inferred.columns if name not in names]
    guess.perhaps_renamed = _perhaps_renamed(layouts)

    rows = [_row(event) for event in found]
    written = [row for event, row in zip(found, rows, strict=True) if event.op != "d"] or rows
    unbounded = {name for report in reports for name, stats in report.columns.items() if stats.digits}
    for name in names:
        column = inferred.columns.get(name)
        if column is None or column.stated is None:
            _guess_type(guess, name, [row.get(name) for row in written])
            continue
        guess.columns[name] = column_types.spell(column.type)
        if name in unbounded:
            guess.notes[name] = "the source allows more digits than a decimal has"
        else:
            guess.stated.add(name)

    if is_documents or stated_key is not None:
        guess.key, guess.is_key_stated = key, True
        guess.key_reason = "as in every MongoDB collection" if is_documents else "from the sink's key files"
    else:
        guess.key, guess.key_reason = _guess_key(names, _changes(found, rows))
    return guess


def _spells_null(values: Sequence[str | None]) -> bool:
    """Whether the word NULL stands among numbers or dates."""
    return "NULL" in values and _type_of_texts([value for value in values if value != "NULL"]) != "string"


def _find_dms_columns(guess: Guess, values: Values) -> None:
    """Move what DMS added out of the table's columns."""
    first = next(iter(guess.columns))
    leads = len(guess.columns) > 1 and _all_match(values[first], MOMENT)
    if leads and (not guess.is_named or COMMIT_TIME_NAMES.search(first) or _all_match(values[first], r".*\.\d{6}")):
        guess.timestamp_column = guess.sequence_by = first
        del guess.columns[first]
    for name in list(guess.columns):
        is_change_sequence = _all_match(values[name], r"20\d{33}")
        if is_change_sequence or name.startswith("ar_h_") or (name.startswith("bi_") and name[3:] in guess.columns):
            guess.extra_columns[name] = guess.columns.pop(name)
        if is_change_sequence:
            guess.extra_columns[name], guess.sequence_by = "decimal(38,0)", name


def _row(event: Event) -> dict[str, Any]:
    """Return the event's row, by column name."""
    image = event.after or event.before or {}
    own = column_names(image)
    return {field if field == json_values.DOCUMENT_ID else own[field]: value for field, value in image.items()}


def _guess_type(guess: Guess, name: str, values: list[Any]) -> None:
    for place in Placeholder(None).find(values, set(map(type, values))):
        values[place] = None
    guess.columns[name], note = _type_of_json(name, values)
    if note:
        guess.notes[name] = note
    if BASE64_DECIMAL in guess.columns[name]:
        guess.unknown_scales.append(name)


def _perhaps_renamed(layouts: Sequence[tuple[str, ...]]) -> dict[str, str]:
    """Return the columns that went as another came in the same place."""
    renamed = {}
    for older, newer in pairwise(layouts):
        for old, new in zip(older, newer, strict=False):
            if old not in layouts[-1] and new in layouts[-1] and new not in older:
                renamed[old] = new
    return renamed


def _changes(found: Sequence[Event], rows: Sequence[dict[str, Any]]) -> list[SampledChange]:
    changes: list[SampledChange] = []
    is_first_snapshot = True
    for event, row in zip(found, rows, strict=True):
        mark = event.origin.snapshot_mark(event.op)
        if mark in (None, "incremental"):
            is_first_snapshot = False
        texts = {name: scalars.as_text(value) for name, value in row.items() if value is not None}
        # A later snapshot reads the same keys again, as an update does.
        op = "U" if mark and not is_first_snapshot else OPS[event.op]
        changes.append(SampledChange(op, texts, is_first_snapshot))
        if mark == "last":
            is_first_snapshot = False
    return changes


def _guess_key(names: Sequence[str], changes: Sequence[SampledChange]) -> tuple[list[str], str]:
    """Return the likeliest key, which is empty if the rows repeat, and the reason for it."""
    in_deletes = _only_columns_in_deletes(names, changes)
    if in_deletes and _is_unique(in_deletes, changes):
        return in_deletes, "deletes carry only these columns"
    for key in _candidates(names):
        if _is_unique(key, changes):
            return key, "unique in the sampled rows"
    return [], "NO unique columns were found. Leave it empty only if the table has no key"


def _candidates(names: Sequence[str]) -> list[list[str]]:
    """Return the keys to try, the likeliest first."""
    candidates = [["id"]] if "id" in names else []
    like_ids = [name for name in names[:20] if LIKE_AN_ID.search(name)]
    if names and names[0] not in like_ids and not names[0].endswith("id"):
        candidates += [list(key) for count in (1, 2) for key in combinations(like_ids, count)]
    candidates += [list(names[:count]) for count in range(1, min(MAX_KEY_COLUMNS, len(names)) + 1)]
    return candidates + [[name] for name in names]


def _only_columns_in_deletes(names: Sequence[str], changes: Sequence[SampledChange]) -> list[str]:
    """Return the columns that deletes have real values in, if they leave the others out or fill them in."""
    deletes = [change for change in changes if change.op == "D"]
    carried = [name for name in names if any(_has_value(delete, name) for delete in deletes)]
    if not 0 < len(carried) <= MAX_KEY_COLUMNS:
        return []
    # A whole old row can have nulls and zeros too, so some column must be seen to have lost its value.
    deleted = {_key_of(delete, carried) for delete in deletes}
    written = [change for change in changes if change.op != "D"]
    before = [change for change in written if _key_of(change, carried) in deleted] or written
    others = [name for name in names if name not in carried]
    return carried if any(all(_has_value(change, name) for change in before) for name in others) else []


def _is_unique(key: Sequence[str], changes: Sequence[SampledChange]) -> bool:
    if any(None in _key_of(change, key) for change in changes):
        return False
    distinct = [_key_of(change, key) for change in changes if change.is_loaded]
    if not distinct:
        deleted = {_key_of(change, key) for change in changes if change.op == "D"}  # these may be inserted again
        inserted = (_key_of(change, key) for change in changes if change.op == "I")
        distinct = [values for values in inserted if values not in deleted]
    return len(set(distinct)) == len(distinct)


def _key_of(change: SampledChange, key: Sequence[str]) -> tuple[str | None, ...]:
    return tuple(change.row.get(name) for name in key)


def _has_value(change: SampledChange, name: str) -> bool:
    return not FILLER.fullmatch(change.row.get(name) or "")


def _all_match(values: Sequence[str | None], pattern: str) -> bool:
    """Whether there are values beside the nulls, and all of them match."""
    present = [value for value in values if value is not None]
    return bool(present) and all(re.fullmatch(pattern, value) for value in present)


def _type_of_texts(values: Sequence[str | None]) -> str:
    """Return the type for a column of a CSV file."""
    present = [value for value in values if value is not None]
    if _all_match(present, WHOLE):
        return _whole_type(present)
    if _all_match(present, rf"{WHOLE}(\.\d+)?|[+-]?\d\.\d+[eE][+-]?\d+"):
        scales = {len(value.partition(".")[2]) for value in present}
        longest = max(map(len, present))
        if any("e" in value.lower() for value in present) or (len(scales) > 1 and longest <= 20):
            return "double"
        return f"decimal(38,{max(scales)})" if longest + max(scales) <= 38 else "string"
    if _all_match(present, "(?i)true|false"):
        return "boolean"
    return _time_type(present) or "string"


def _type_of_json(name: str, values: Sequence[Any]) -> tuple[str, str | None]:
    """Return the type for a column of events without a schema, and a note for the user where it needs one."""
    present = [value for value in values if value is not None]
    kinds = set(map(type, present))
    if not present:
        return "string", "only nulls were seen"
    if kinds == {bool}:
        return "boolean", None
    if kinds == {bytes}:
        return "binary", None
    if kinds == {int}:
        return _type_of_counts(name, present)
    if kinds <= {int, Number}:
        digits = max(len(re.sub(r"(?i)e.*|\D", "", str(value)).strip("0")) for value in present)
        return "double" if digits <= DOUBLE_DIGITS else "decimal(38,18)", None
    if kinds == {str}:
        return _type_of_strings(name, present)
    if kinds == {list}:
        element, note = _type_of_json(name, [item for value in present for item in value])
        return f"array<{element}>", note
    return "string", "kept as JSON" if dict in kinds else None


def _whole_type(texts: Sequence[str]) -> str:
    if max(len(text.lstrip("-")) for text in texts) > 38:
        return "string"
    return "bigint" if all(abs(int(text)) < 2**63 for text in texts) else "decimal(38,0)"


def _time_type(texts: Sequence[str]) -> str | None:
    finite = [text for text in texts if text not in ENDS_OF_TIME]
    if _all_match(finite, DAY):
        return "date"
    if _all_match(finite, MOMENT):
        return "timestamp" if _all_match(finite, LOCAL_MOMENT) else "timestamptz"
    return None


def _type_of_counts(name: str, counts: Sequence[int]) -> tuple[str, str | None]:
    """Debezium writes dates and times as counts since 1970, so only the name and the size can tell."""
    usual = sorted(map(abs, counts))[len(counts) // 2]
    if DAY_NAME.search(name) and 1000 < usual < 100_000:
        return "date", "from its name; the events have whole numbers"
    if MOMENT_NAME.search(name) and usual > 10**11:
        return "timestamp", "from its name; the events have whole numbers"
    return _whole_type([str(count) for count in counts]), None


def _type_of_strings(name: str, texts: Sequence[str]) -> tuple[str, str | None]:
    if kind := _time_type(texts):
        return kind, None
    if not _all_match(texts, BASE64) or _all_match(texts, r"\d+"):
        return "string", None
    # Words such as `paid` are base64 too.
    is_padded = any(text.endswith("=") for text in texts)
    is_money = MONEY_NAME.search(name) and not _all_match(texts, r"[A-Z]?[a-z]+|[A-Z]+")
    if (is_padded or is_money) and max(map(len, texts)) <= LONGEST_BASE64_DECIMAL:
        example = max(texts, key=lambda text: abs(int.from_bytes(base64.b64decode(text), signed=True)))
        reading = scalars.decimal_text(example, GUESSED_SCALE)
        return BASE64_DECIMAL, f'CHECK THE SCALE, which the events do not give. With this one, "{example}" is {reading}'
    return "string", "it looks like base64. If the source has bytes, write binary" if is_padded else None
