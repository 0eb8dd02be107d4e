"""Texts and typed arrays to a column's type. A value is taken exactly or refused, and never guessed.

The exceptions are counted: digits beyond the microsecond are cut, `infinity` is the end of time, and a zero date null.
Arrow reads the spellings that databases write a column at a time, and `spellings.py` each distinct other one.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakehouse.columns import column_types
from lakehouse.columns.column_types import MAX_PRECISION, TIME, TIMESTAMP, TIMESTAMPTZ
from lakehouse.errors import UnreadableFileError
from lakehouse.formats.rendering import as_text, elements, is_list, is_number, plain
from lakehouse.formats.shape import Settings, Shape
from lakehouse.formats.spellings import (
    END_OF_TIME,
    LONG_WHOLE,
    MICROS_A_DAY,
    NUMBER,
    ONE_POINT,
    START_OF_TIME,
    UUID,
    AmbiguousError,
    Speller,
    field_for,
)

NEIGHBOURS = 128
RETRY_PARTS = 16

# Timestamps as databases write them.
DAY = r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])"
CLOCK = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d"
MOMENT = rf"{DAY}[ T]{CLOCK}"
MICROS = r"(\.\d{1,6})?"
ZONE = r"(Z|[+-](0\d|1[0-7])(:?[0-5]\d)?)"
SECONDS_CHARACTERS = len("2024-06-12 10:00:00")
MICROS_CHARACTERS = len("2024-06-12 10:00:00.123456")

MICROS_IN = {"s": 10**6, "ms": 10**3, "us": 1}
# Writers spell `infinity` as a number at or near the largest that they can store.
INFINITE_MICROS = 9_223_372_036_825_200_000
INFINITE_DAYS = 2**31 - 1
HOLDERS = {
    **dict.fromkeys((pa.int8(), pa.int16(), pa.int32(), pa.uint8(), pa.uint16()), pa.int32()),
    **dict.fromkeys((pa.int64(), pa.uint32()), pa.int64()),
    **dict.fromkeys((pa.string(), pa.null()), pa.string()),
    **{kind: kind for kind in (pa.bool_(), pa.float32(), pa.float64(), pa.date32(), pa.binary(), pa.uuid())},
    pa.uint64(): pa.decimal128(20, 0),
}


@dataclass(frozen=True)
class Parsed:
    """What comes of reading a column: its values, and the reasons for those that were refused."""

    values: pa.Array
    """Of the stored type, and null where refused."""
    faults: dict[int, str] = field(default_factory=dict)
    """By index, what to say after a refused value: `does not fit int exactly. …`. They quote no value."""
    adjusted: Counter[str] = field(default_factory=Counter)
    """How many values were `cut`, `infinite` or a `zero_date`."""
    given: pa.Array | None = None
    """What was read, for a fault to quote."""


class Form(NamedTuple):
    """A standard spelling. Arrow's casts also take texts that are wrong, such as `0x10`, so a test guards each."""

    matches: Callable[[pa.Array], pa.Array]
    cast: Callable[[pa.Array], pa.Array]
    """May give null for a text, or raise ArrowInvalid, and so leave it to `spellings.py`."""
    adjustment: str | None = None


def does_not_fit(kind: pa.DataType) -> str:
    """Return the fault of a value that this type cannot hold."""
    return f"does not fit {column_types.spell(kind)} exactly. Correct the value, or the column's type"


def rows_where(mask: pa.Array) -> list[int]:
    """Return the indexes at which the mask is true."""
    return list(pc.indices_nonzero(mask).to_pylist()) if mask.true_count else []


def parse(texts: pa.Array, kind: pa.DataType, settings: Settings, point_is_ambiguous: bool = False) -> Parsed:
    """Return the values that the texts spell, in the type that stores `kind`, and a fault for each that is refused.

    With `point_is_ambiguous`, as in a file with semicolons, 1.234 may be a thousand and more.
    """
    if texts.type != pa.string():
        texts = texts.cast(pa.string())
    if kind == pa.string():
        return Parsed(texts)
    return replace(_parse_forms(texts, _standard_forms(kind), kind, Speller(settings, point_is_ambiguous)), given=texts)


def default_of(shape: Shape, name: str) -> pa.Scalar:
    """Return the source's default for the column. One that does not fit the column's type holds the file."""
    column = shape.columns[name]
    parsed = parse(pa.array([column.default], pa.string()), column.type, replace(shape.settings, decimal_mark="."))
    if parsed.faults:
        raise UnreadableFileError(
            f"it lacks the column `{name}`, whose default in the source does not fit "
            f"{column_types.spell(column.type)}. Add the column to the file, or declare it as string"
        )
    return parsed.values[0]


def convert(array: pa.Array, kind: pa.DataType, settings: Settings) -> Parsed:
    """Return the values in the type that stores `kind`, and a fault for each that it cannot hold exactly."""
    array = plain(array)
    if array.null_count == len(array):
        return Parsed(pa.nulls(len(array), column_types.stored(kind)))
    if array.type == pa.string():
        return _convert_texts(array, kind, settings)
    if kind == pa.string():
        return Parsed(as_text(array))
    convert_all = _convert_nested if pa.types.is_nested(array.type) else _convert_primitives
    return replace(convert_all(array, kind, settings), given=array)


def stated_type(given: pa.DataType) -> pa.DataType:
    """Return the column type that holds every value of an Arrow type. Raises ValueError if there is none."""
    given = plain(pa.nulls(0, given)).type
    if column_types.depth(given) > column_types.MAX_DEPTH:
        raise ValueError("no column type is nested so deeply")
    if pa.types.is_struct(given) and given.num_fields:
        return column_types.struct_or_text([(field.name, stated_type(field.type)) for field in given])
    if is_list(given) or pa.types.is_map(given):
        return column_types.with_children(given, stated_type)
    if pa.types.is_decimal(given):
        scale = max(given.scale, 0)
        precision = max(given.precision - given.scale, 0) + scale
        return pa.decimal128(precision, scale) if precision <= MAX_PRECISION else pa.string()
    if pa.types.is_timestamp(given):
        return TIMESTAMPTZ if given.tz else TIMESTAMP
    if pa.types.is_time(given):
        return TIME
    if given not in HOLDERS:
        raise ValueError(f"no column type holds {given}")
    return HOLDERS[given]


def _parse_forms(texts: pa.Array, forms: Sequence[Form], kind: pa.DataType, speller: Speller) -> Parsed:
    """Read the texts that are in the first form, and hand the others on."""
    if not forms:
        return _parse_distinct(texts, kind, speller)
    form, matches = forms[0], forms[0].matches(texts)
    if speller.point_may_separate_thousands:
        matches = pc.and_not(matches, _spelt(ONE_POINT)(texts))
    if not matches.true_count:
        return _parse_forms(texts, forms[1:], kind, speller)

    values = _cast(pc.if_else(matches, texts, None) if matches.false_count else texts, form, column_types.stored(kind))
    adjusted: Counter[str] = Counter()
    if form.adjustment:
        adjusted += Counter({form.adjustment: len(values) - values.null_count})
    if values.null_count == texts.null_count:
        return Parsed(values, adjusted=adjusted)

    is_left = pc.and_(texts.is_valid(), values.is_null())
    rest = _parse_forms(texts.filter(is_left), forms[1:], kind, speller)
    rows = rows_where(is_left) if rest.faults else []
    faults = {rows[index]: fault for index, fault in rest.faults.items()}
    return Parsed(pc.replace_with_mask(values, is_left, rest.values), faults, adjusted + rest.adjusted)


def _cast(texts: pa.Array, form: Form, stored: pa.DataType) -> pa.Array:
    """Cast the texts. One such as 30 February fails the whole cast, so then only its neighbours are left null."""
    try:
        return form.cast(texts)
    except pa.ArrowInvalid:
        if len(texts) <= NEIGHBOURS:
            return pa.nulls(len(texts), stored)
    step = max(NEIGHBOURS, len(texts) // RETRY_PARTS)
    return pa.concat_arrays([_cast(texts.slice(start, step), form, stored) for start in range(0, len(texts), step)])


def _parse_distinct(texts: pa.Array, kind: pa.DataType, speller: Speller) -> Parsed:
    """Read each distinct text once, in Python."""
    encoded = texts.dictionary_encode()
    repeats = np.bincount(encoded.indices.drop_null().to_numpy()).tolist()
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


def _spelt(pattern: str) -> Callable[[pa.Array], pa.Array]:
    """Return a test of which texts are wholly this pattern."""
    return lambda texts: pc.match_substring_regex(texts, f"^(?:{pattern})$")


def _standard_forms(kind: pa.DataType) -> list[Form]:
    """Return the standard spellings of a type, the commonest first."""
    if pa.types.is_integer(kind):
        return [Form(_is_digits, lambda texts: texts.cast(kind))]
    if pa.types.is_floating(kind):
        return [Form(_is_plain_float, lambda texts: _in_range(texts.cast(kind)))]
    if pa.types.is_decimal(kind):
        return _decimal_forms(kind)
    if pa.types.is_date(kind):
        return [Form(_spelt(DAY), lambda texts: texts.cast(kind))]
    if pa.types.is_timestamp(kind):
        return _timestamp_forms(kind)
    if kind == TIME:
        return [
            Form(_spelt(CLOCK), lambda texts: texts),
            Form(_spelt(rf"{CLOCK}\.\d{{1,6}}0*"), lambda texts: pc.ascii_rtrim(pc.ascii_rtrim(texts, "0"), ".")),
        ]
    if kind == pa.uuid():
        return [Form(_spelt(UUID), pc.ascii_lower)]
    return []


def _is_digits(texts: pa.Array) -> pa.Array:
    """Tell integers without a pattern, which would take several times as long as the cast."""
    is_digits = pc.ascii_is_decimal(texts)
    return pc.ascii_is_decimal(pc.ascii_ltrim(texts, "-")) if is_digits.false_count else is_digits


def _is_as_long_as_dms_writes(texts: pa.Array) -> pa.Array:
    """Tell the usual timestamps without a pattern. At these lengths, Arrow's cast takes only what it should."""
    lengths = pc.binary_length(texts)
    return pc.or_(pc.equal(lengths, SECONDS_CHARACTERS), pc.equal(lengths, MICROS_CHARACTERS))


def _is_plain_float(texts: pa.Array) -> pa.Array:
    return pc.and_not(_spelt(NUMBER)(texts), _spelt(LONG_WHOLE)(texts))


def _in_range(numbers: pa.Array) -> pa.Array:
    """Leave out infinities and zeros, which may stand for a number that is too large or too small."""
    return pc.if_else(pc.and_(pc.is_finite(numbers), pc.not_equal(numbers, 0)), numbers, None)


def _decimal_forms(kind: pa.DataType) -> list[Form]:
    # Arrow overflows in silence on a text with more digits than its type's largest precision.
    whole_digits = kind.precision - kind.scale
    whole = rf"[+-]?\d{{1,{whole_digits}}}" if whole_digits else "[+-]?0"
    fraction = rf"\.\d{{0,{kind.scale}}}"
    wide = pa.decimal256(2 * MAX_PRECISION, kind.scale)
    return [
        Form(_spelt(rf"{whole}({fraction})?"), lambda texts: texts.cast(kind)),
        Form(_spelt(rf"{whole}{fraction}0{{1,{MAX_PRECISION - 1}}}"), lambda texts: texts.cast(wide).cast(kind)),
    ]


def _timestamp_forms(kind: pa.DataType) -> list[Form]:
    def to_the_microsecond(texts: pa.Array) -> pa.Array:
        return pc.utf8_slice_codeunits(texts, 0, MICROS_CHARACTERS).cast(TIMESTAMP).cast(kind)

    return [
        Form(_is_as_long_as_dms_writes, lambda texts: texts.cast(TIMESTAMP).cast(kind)),
        Form(_spelt(MOMENT + MICROS), lambda texts: texts.cast(TIMESTAMP).cast(kind)),
        Form(_spelt(MOMENT + MICROS + ZONE), lambda texts: texts.cast(TIMESTAMPTZ).cast(kind)),
        Form(_spelt(DAY), lambda texts: texts.cast(TIMESTAMP).cast(kind)),
        Form(_spelt(MOMENT + r"\.\d{6}0+"), to_the_microsecond),
        Form(_spelt(MOMENT + r"\.\d{6}0*[1-9]\d*"), to_the_microsecond, "cut"),
    ]


def _convert_texts(texts: pa.Array, kind: pa.DataType, settings: Settings) -> Parsed:
    try:
        texts.validate(full=True)
    except pa.ArrowInvalid:  # Parquet's readers do not check that a string is text
        readable = as_text(texts)
        is_damaged = pc.not_equal(readable.view(pa.binary()), texts.view(pa.binary()))
        parsed = parse(pc.if_else(is_damaged, None, readable), kind, settings)
        damaged = dict.fromkeys(rows_where(is_damaged), "is not valid UTF-8. Correct it, or make the column binary")
        return Parsed(parsed.values, parsed.faults | damaged, parsed.adjusted, readable)
    return parse(texts, kind, settings)


def _convert_primitives(array: pa.Array, kind: pa.DataType, settings: Settings) -> Parsed:
    given = array.type
    if pa.types.is_timestamp(given) and pa.types.is_timestamp(kind):
        return _convert_timestamps(array, kind)
    if given == kind == pa.date32():
        days, adjusted = _without_infinity(array.view(pa.int32()), INFINITE_DAYS, MICROS_A_DAY)
        return Parsed(days.view(kind), adjusted=adjusted)
    if given == kind == column_types.stored(kind) or column_types.widens(given, kind):
        return Parsed(array.cast(kind))
    if pa.types.is_integer(given) and pa.types.is_integer(kind):
        try:
            return Parsed(array.cast(kind))
        except pa.ArrowInvalid:
            pass  # their texts show which are out of range
    if given == pa.binary() and pa.types.is_fixed_size_binary(kind):
        return _refusing(Parsed(array), pc.not_equal(pc.binary_length(array), kind.byte_width), kind)
    if given == pa.binary() and kind == pa.uuid() and pc.all(pc.equal(pc.binary_length(array), 16)).as_py():
        return Parsed(as_text(array.cast(pa.binary(16)).cast(kind)))
    if is_number(given) and not is_number(kind) and kind != pa.bool_():  # its digits are neither a date nor hex
        return _refused(array, kind)
    # Any other value goes through its text, so that the same rules refuse what does not fit.
    texts = array.cast(pa.string()) if is_number(given) else as_text(array)
    return parse(texts, kind, replace(settings, decimal_mark="."))


def _convert_timestamps(array: pa.Array, kind: pa.DataType) -> Parsed:
    ticks, unit = array.view(pa.int64()), array.type.unit
    if unit == "ns":
        micros, nanos = np.divmod(ticks.fill_null(0).to_numpy(), 1000)
        values = pa.array(micros, mask=array.is_null().to_numpy(zero_copy_only=False))
        return Parsed(values.view(kind), adjusted=+Counter(cut=int(np.count_nonzero(nanos))))
    ticks, adjusted = _without_infinity(ticks, INFINITE_MICROS // MICROS_IN[unit], MICROS_IN[unit])
    return Parsed(pc.multiply(ticks, MICROS_IN[unit]).view(kind), adjusted=adjusted)


def _without_infinity(ticks: pa.Array, limit: int, micros_a_tick: int) -> tuple[pa.Array, Counter[str]]:
    """Return the ticks with those at or past the limit made the start or the end of time, and their count."""
    is_last, is_first = pc.greater_equal(ticks, limit), pc.less_equal(ticks, -limit)
    if count := is_last.true_count + is_first.true_count:
        ticks = pc.if_else(is_last, pa.scalar(END_OF_TIME // micros_a_tick, ticks.type), ticks)
        ticks = pc.if_else(is_first, pa.scalar(START_OF_TIME // micros_a_tick, ticks.type), ticks)
    return ticks, +Counter(infinite=count)


def _convert_nested(array: pa.Array, kind: pa.DataType, settings: Settings) -> Parsed:
    given = array.type
    if pa.types.is_struct(given) and pa.types.is_struct(kind):
        return _convert_structs(array, kind, settings)
    if (is_list(given) and is_list(kind)) or (pa.types.is_map(given) and pa.types.is_map(kind)):
        return _convert_collections(array, kind, settings)
    if pa.types.is_map(kind) or pa.types.is_struct(kind):  # as JSON, a struct and a map are alike
        return parse(as_text(array), kind, settings)
    return _refused(array, kind)


def _convert_structs(array: pa.Array, kind: pa.DataType, settings: Settings) -> Parsed:
    fields: dict[str, Parsed] = {}
    is_refused = np.zeros(len(array), bool)
    for given_name, child in zip(array.type.names, array.flatten(), strict=True):
        name = field_for(kind, given_name)
        if name is None or name in fields:  # its values would be lost
            is_refused[rows_where(child.is_valid())] = True
        else:
            fields[name] = convert(child, kind.field(name).type, settings)
            is_refused[list(fields[name].faults)] = True
    stored = column_types.stored(kind)
    children = [fields[part.name].values if part.name in fields else pa.nulls(len(array), part.type) for part in stored]
    values = pa.StructArray.from_arrays(children, fields=list(stored), mask=array.is_null())
    adjusted = sum((part.adjusted for part in fields.values()), Counter[str]())
    return _refusing(Parsed(values, adjusted=adjusted), pa.array(is_refused), kind)


def _convert_collections(array: pa.Array, kind: pa.DataType, settings: Settings) -> Parsed:
    offsets, members = elements(array)
    stored = column_types.stored(kind)
    if pa.types.is_map(kind):
        given_keys, given_items = members.flatten()
        keys, items = convert(given_keys, kind.key_type, settings), convert(given_items, kind.item_type, settings)
        refused, adjusted = [*rows_where(keys.values.is_null()), *items.faults], keys.adjusted + items.adjusted
        # Arrow allows no null key, even in a map that is about to be refused.
        has_key = keys.values.is_valid()
        kept_before = np.concatenate([[0], np.cumsum(has_key.to_numpy(zero_copy_only=False))])
        starts = pa.array(kept_before[offsets.to_numpy()], pa.int32())
        entries = keys.values.filter(has_key), items.values.filter(has_key)
        values = pa.MapArray.from_arrays(starts, *entries, type=stored, mask=array.is_null())
    else:
        items = convert(members, kind.value_type, settings)
        refused, adjusted = list(items.faults), items.adjusted
        values = pa.ListArray.from_arrays(offsets, items.values, type=stored, mask=array.is_null())
    is_refused = np.zeros(len(array), bool)
    is_refused[np.searchsorted(offsets.to_numpy(), refused, side="right") - 1] = True
    return _refusing(Parsed(values, adjusted=adjusted), pa.array(is_refused), kind)


def _refused(array: pa.Array, kind: pa.DataType) -> Parsed:
    """Refuse every value but the nulls."""
    return _refusing(Parsed(pa.nulls(len(array), column_types.stored(kind))), array.is_valid(), kind)


def _refusing(parsed: Parsed, is_refused: pa.Array, kind: pa.DataType) -> Parsed:
    """Return the values with a null and a fault wherever the mask is true."""
    rows = rows_where(is_refused)
    if not rows:
        return parsed
    kept = pc.if_else(is_refused, None, pa.array(np.arange(len(is_refused))))
    return Parsed(parsed.values.take(kept), dict.fromkeys(rows, does_not_fit(kind)), parsed.adjusted)
