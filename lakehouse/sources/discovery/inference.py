"""Guess a table's columns, types and key from samples of its files."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations

from lakehouse.sources.discovery.sampling import FileSample
from lakehouse.sources.layout import column_name

Values = Sequence[str | None]
MOMENT = r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(\.\d{1,6}0*)?(Z|[+-]\d\d(:?\d\d)?)?"
WHOLE = r"-?(0|[1-9]\d*)"  # 007 is a code
COMMIT_TIME_NAMES = re.compile(r"dms|commit|cdc|transact|ar_h_|^timestamp$|^ts$")
MAX_KEY_COLUMNS = 3


@dataclass
class Guess:
    columns: dict[str, str]
    stated: set[str]
    """Columns whose type the files state."""
    key: list[str] = field(default_factory=list)
    key_reason: str = ""
    is_named: bool = True
    is_debezium: bool = False
    timestamp_column: str | None = None
    extra_columns: dict[str, str] = field(default_factory=dict)
    previous_key: list[str] = field(default_factory=list)
    sequence_by: str | None = None
    older_layouts: list[list[str]] = field(default_factory=list)
    null_value: str | None = None


def infer(samples: Sequence[FileSample]) -> Guess:
    """The samples are in file order."""
    named = [[column_name(name) for name in sample.names] for sample in samples if sample.names]
    width = max(len(sample.rows[0]) for sample in samples)
    names = list(dict.fromkeys(name for layout in named for name in layout))
    names += [f"column_{index + 1}" for index in range(len(names), width)]
    layouts = [[column_name(n) for n in s.names] if s.names else names[: len(s.rows[0])] for s in samples]
    rows = [
        (sample, op, dict(zip(layout, row, strict=True)))
        for sample, layout in zip(samples, layouts, strict=True)
        for op, row in zip(sample.ops, sample.rows, strict=True)
    ]
    values = {name: [row.get(name) for _, _, row in rows] for name in names}
    stated = {column_name(name): kind for sample in samples for name, kind in sample.types.items()}
    guess = Guess({}, set(stated), is_named=bool(named), is_debezium=samples[0].is_debezium)
    if any("NULL" in found and _type_of([v for v in found if v != "NULL"]) != "string" for found in values.values()):
        guess.null_value = "NULL"
        values = {name: [None if value == "NULL" else value for value in found] for name, found in values.items()}
    guess.columns = {name: stated.get(name) or _type_of(values[name]) for name in names}
    if not guess.is_debezium:
        _find_dms_columns(guess, values)
    ops = [op for _, op, _ in rows]
    inserted = [sample.is_load for sample, _, _ in rows]
    _find_key(guess, values, ops, inserted if any(inserted) else [op == "I" for op in ops])
    if all(f"bi_{name}" in guess.extra_columns for name in guess.key):
        guess.previous_key = [f"bi_{name}" for name in guess.key]
    distinct = dict.fromkeys(tuple(name for name in layout if name in guess.columns) for layout in layouts)
    guess.older_layouts = [
        list(layout) for layout in distinct if len(layout) < len(guess.columns) and not guess.is_debezium
    ]
    return guess


def _all(values: Values, pattern: str) -> bool:
    present = [value for value in values if value is not None]
    return bool(present) and all(re.fullmatch(pattern, value) for value in present)


def _type_of(values: Values) -> str:
    present = [value for value in values if value is not None]
    if _all(values, WHOLE):
        digits = max(len(value.lstrip("-")) for value in present)
        return (
            "bigint"
            if all(abs(int(v[:40])) < 2**63 for v in present)
            else "decimal(38,0)"
            if digits <= 38
            else "string"
        )
    if _all(values, rf"{WHOLE}(\.\d+)?|[+-]?\d\.\d+[eE][+-]?\d+"):
        scales = {len(value.partition(".")[2]) for value in present}
        if any("e" in value.lower() for value in present) or (len(scales) > 1 and max(map(len, present)) <= 20):
            return "double"
        return f"decimal(38,{max(scales)})" if max(map(len, present)) + max(scales) <= 38 else "string"
    patterns = {"boolean": "(?i)true|false", "date": r"\d{4}-\d\d-\d\d", "timestamp": MOMENT}
    return next((kind for kind, pattern in patterns.items() if _all(values, pattern)), "string")


def _find_dms_columns(guess: Guess, values: dict[str, list[str | None]]) -> None:
    """Move what DMS added out of the table's columns."""
    first = next(iter(guess.columns))
    leads = len(guess.columns) > 1 and _all(values[first], MOMENT)
    if leads and (not guess.is_named or COMMIT_TIME_NAMES.search(first) or _all(values[first], r".*\.\d{6}")):
        guess.timestamp_column = guess.sequence_by = first
        del guess.columns[first]
    for name in list(guess.columns):
        is_change_sequence = _all(values[name], r"20\d{33}")
        if is_change_sequence or name.startswith("ar_h_") or (name.startswith("bi_") and name[3:] in guess.columns):
            guess.extra_columns[name] = guess.columns.pop(name)
        if is_change_sequence:
            guess.extra_columns[name], guess.sequence_by = "decimal(38,0)", name


def _find_key(guess: Guess, values: dict[str, list[str | None]], ops: list[str], distinct_rows: list[bool]) -> None:
    names = list(guess.columns)
    filled = [name for name in names if None not in values[name]]
    deletes = [index for index, op in enumerate(ops) if op == "D"]
    in_deletes = [name for name in names if any(values[name][index] is not None for index in deletes)]

    def is_unique(key: Sequence[str]) -> bool:
        keys = [tuple(values[name][index] for name in key) for index, counts in enumerate(distinct_rows) if counts]
        return set(key) <= set(filled) and len(set(keys)) == len(keys)

    if 0 < len(in_deletes) <= min(MAX_KEY_COLUMNS, len(names) - 1) and is_unique(in_deletes):
        guess.key, guess.key_reason = in_deletes, "deletes carry only these columns"
        return
    leading = [names[:count] for count in range(1, MAX_KEY_COLUMNS + 1)]
    like_ids = [name for name in names[:20] if re.search(r"(^|_)(id|key|code|no|number)$", name)]
    preferred = [list(key) for count in (1, 2) for key in combinations(like_ids, count) if names[0] not in like_ids]
    candidates = [*([["id"]] if "id" in names else []), *preferred, *leading, *([name] for name in filled)]
    unique = next(filter(is_unique, candidates), None)
    guess.key = unique or names[:1]
    guess.key_reason = "unique in the sampled rows" if unique else "NO unique columns were found"
