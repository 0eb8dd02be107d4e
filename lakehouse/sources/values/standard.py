"""The spellings that databases write, which Arrow reads a column at a time.

Arrow's casts also take texts that must be refused, such as `0x10`, so each form has a pattern that guards its cast.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from lakehouse.column_types import MAX_PRECISION, TIME, TIMESTAMP, TIMESTAMPTZ
from lakehouse.sources.values.numbers import NUMBER
from lakehouse.sources.values.spellings import UUID

DAY = r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])"
CLOCK = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d"
MOMENT = rf"{DAY}[ T]{CLOCK}"
MICROS = r"(\.\d{1,6})?"
ZONE = r"(Z|[+-](0\d|1[0-7])(:?[0-5]\d)?)"
MOMENT_CHARACTERS = len("2024-06-12 10:00:00.123456")


class Form(NamedTuple):
    pattern: str
    cast: Callable[[pa.Array], pa.Array]
    """May give null for a text, or raise ArrowInvalid, and so leave it to `spellings.py`."""
    adjustment: str | None = None


@cache
def forms(kind: pa.DataType) -> list[Form]:
    """Return the standard spellings of a type, the commonest first."""
    if pa.types.is_integer(kind):
        return [Form(r"-?\d{1,19}", lambda texts: texts.cast(kind))]
    if pa.types.is_floating(kind):
        return [Form(NUMBER, lambda texts: _finite(texts.cast(kind)))]
    if pa.types.is_decimal(kind):
        return _decimal_forms(kind)
    if pa.types.is_date(kind):
        return [Form(DAY, lambda texts: texts.cast(kind))]
    if pa.types.is_timestamp(kind):
        return _timestamp_forms(kind)
    if kind == TIME:
        return [
            Form(CLOCK, lambda texts: texts),
            Form(rf"{CLOCK}\.\d{{1,6}}0*", lambda texts: pc.ascii_rtrim(pc.ascii_rtrim(texts, "0"), ".")),
        ]
    if kind == pa.uuid():
        return [Form(UUID, pc.ascii_lower)]
    return []


def _finite(numbers: pa.Array) -> pa.Array:
    return pc.if_else(pc.is_finite(numbers), numbers, None)


def _decimal_forms(kind: pa.DataType) -> list[Form]:
    # Arrow overflows in silence on a text with more digits than its type's largest precision.
    whole_digits = kind.precision - kind.scale
    whole = rf"[+-]?\d{{1,{whole_digits}}}" if whole_digits else "[+-]?0"
    fraction = rf"\.\d{{0,{kind.scale}}}"
    wide = pa.decimal256(2 * MAX_PRECISION, kind.scale)
    return [
        Form(rf"{whole}({fraction})?", lambda texts: texts.cast(kind)),
        Form(rf"{whole}{fraction}0{{1,{MAX_PRECISION - 1}}}", lambda texts: texts.cast(wide).cast(kind)),
    ]


def _timestamp_forms(kind: pa.DataType) -> list[Form]:
    def to_the_microsecond(texts: pa.Array) -> pa.Array:
        return pc.utf8_slice_codeunits(texts, 0, MOMENT_CHARACTERS).cast(TIMESTAMP).cast(kind)

    return [
        Form(MOMENT + MICROS, lambda texts: texts.cast(TIMESTAMP).cast(kind)),
        Form(MOMENT + MICROS + ZONE, lambda texts: texts.cast(TIMESTAMPTZ).cast(kind)),
        Form(DAY, lambda texts: texts.cast(TIMESTAMP).cast(kind)),
        Form(MOMENT + r"\.\d{6}0+", to_the_microsecond),
        Form(MOMENT + r"\.\d{6}0*[1-9]\d*", to_the_microsecond, "cut"),
    ]
