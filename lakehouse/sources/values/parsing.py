"""A column of texts to a column's type: Arrow reads the standard spellings, and Python each distinct other one."""

from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakehouse import column_types
from lakehouse.sources.shape import Settings
from lakehouse.sources.values import standard
from lakehouse.sources.values.numbers import ONE_POINT
from lakehouse.sources.values.results import AmbiguousError, Parsed, does_not_fit, rows_where
from lakehouse.sources.values.spellings import Speller

RETRY_ROWS = 256


def parse(texts: pa.Array, kind: pa.DataType, settings: Settings, point_is_ambiguous: bool = False) -> Parsed:
    """Return the values that the texts spell, in the type that stores `kind`, and a fault for each that is refused.

    With `point_is_ambiguous`, as in a file with semicolons, 1.234 may be a thousand and more.
    """
    if texts.type != pa.string():
        texts = texts.cast(pa.string())
    if kind == pa.string():
        return Parsed(texts)
    stored = column_types.stored(kind)
    values, left, adjusted = pa.nulls(len(texts), stored), texts, Counter[str]()

    may_be_thousands = settings.decimal_mark == "," or (point_is_ambiguous and settings.decimal_mark is None)
    for form in standard.forms(kind):
        if left.null_count == len(left):
            break
        matches = pc.match_substring_regex(left, f"^(?:{form.pattern})$")
        if may_be_thousands:
            matches = pc.and_not(matches, pc.match_substring_regex(left, f"^{ONE_POINT}$"))
        if not matches.true_count:
            continue
        read = _cast(pc.if_else(matches, left, None) if matches.false_count else left, form, stored)
        if form.adjustment:
            adjusted[form.adjustment] += len(read) - read.null_count
        values = read if values.null_count == len(values) else pc.coalesce(values, read)
        if values.null_count == texts.null_count:
            return Parsed(values, adjusted=adjusted)
        left = pc.if_else(read.is_null(), left, None)

    others = _parse_distinct(left, kind, settings, point_is_ambiguous)
    values = others.values if values.null_count == len(values) else pc.coalesce(values, others.values)
    return Parsed(values, others.faults, adjusted + others.adjusted, texts)


def parse_one(text: str, kind: pa.DataType, settings: Settings) -> Any:
    """Return the Python value that one text spells, in the type that stores `kind`. Raises ValueError."""
    parsed = parse(pa.array([text], pa.string()), kind, settings)
    if parsed.faults:
        raise ValueError(f'"{text}" {parsed.faults[0]}')
    try:
        return parsed.values[0].as_py()
    except OverflowError:  # Python has only the years 1 to 9999
        raise ValueError(f'"{text}" {does_not_fit(kind)}') from None


def _cast(texts: pa.Array, form: standard.Form, stored: pa.DataType) -> pa.Array:
    """Cast the texts. One such as 30 February fails the whole cast, so then only its neighbours are left null."""
    try:
        return form.cast(texts)
    except pa.ArrowInvalid:
        if len(texts) <= RETRY_ROWS:
            return pa.nulls(len(texts), stored)
    starts = range(0, len(texts), RETRY_ROWS)
    return pa.concat_arrays([_cast(texts.slice(start, RETRY_ROWS), form, stored) for start in starts])


def _parse_distinct(texts: pa.Array, kind: pa.DataType, settings: Settings, point_is_ambiguous: bool) -> Parsed:
    """Read each distinct text once, in Python."""
    encoded = texts.dictionary_encode()
    repeats = np.bincount(encoded.indices.drop_null().to_numpy()).tolist()
    speller = Speller(settings, point_is_ambiguous)
    values: list[object] = []
    reasons: dict[int, str] = {}
    adjusted: Counter[str] = Counter()
    for index, text in enumerate(encoded.dictionary.to_pylist()):
        speller.adjusted.clear()
        try:
            values.append(speller.read(text, kind))
        except (ValueError, RecursionError) as error:
            values.append(None)
            reasons[index] = str(error) if isinstance(error, AmbiguousError) else does_not_fit(kind)
        else:
            for adjustment, count in speller.adjusted.items():
                adjusted[adjustment] += count * repeats[index]

    faults = {}
    if reasons:
        rows = rows_where(pc.is_in(encoded.indices, pa.array(list(reasons), pa.int32())))
        faults = {row: reasons[index] for row, index in zip(rows, encoded.indices.take(rows).to_pylist(), strict=True)}
    return Parsed(pa.array(values, column_types.stored(kind)).take(encoded.indices), faults, adjusted)
