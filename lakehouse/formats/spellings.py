"""One value of any type from its text, as programs and people spell it. It gets what Arrow leaves in `values.py`."""

import json
import math
import re
import string
from collections import Counter
from dataclasses import dataclass, field, replace
from decimal import Context, Decimal, Inexact, InvalidOperation
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from lakehouse.columns.column_names import simplified
from lakehouse.columns.column_types import TIME
from lakehouse.formats.shape import Settings

TRUE = re.compile(r"(?ai)true|t|yes|y|on|1(\.0+)?")
FALSE = re.compile(r"(?ai)false|f|no|n|off|0(\.0+|e-\d+)?")  # Arrow writes a decimal zero as 0E-18
UUID = r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
NULL_WORDS = ("null", "\\n")
END_OF_DOS_FILE = "\x1a"

NUMBER = r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]{1,9})?"
ONE_POINT = r"[+-]?[1-9][0-9]{0,2}\.[0-9]{3}"
ONE_COMMA = r"[+-]?[1-9][0-9]{0,2},[0-9]{3}"
ENGLISH = re.compile(r"[+-]?[1-9]\d{0,2}(,\d\d)*(,\d{3})+(\.\d*)?", re.ASCII)
CONTINENTAL = re.compile(r"[+-]?([1-9]\d{0,2}(\.\d{3})+(,\d*)?|\d*,\d+([eE][+-]?\d+)?)", re.ASCII)
NEGATIVE = re.compile(r"\(([0-9.,]+)\)|([0-9.,]+)-")
THOUSANDS_GAP = re.compile(r"(?<=[0-9])([^\S\r\n]|['\u2019])(?=[0-9]{3}(?![0-9]))")
NOT_FINITE = re.compile(r"(?ai)nan|[+-]?inf(inity)?")
FLAGS = {"true": 1, "false": 0}  # MySQL's `tinyint(1)` can come as either
LONG_WHOLE = r"[+-]?[0-9]{8,}"  # a float holds every shorter one
FLOAT_OVERFLOW = 2.0**128 - 2.0**103  # the least number that rounds to infinity in 32 bits

MICROS_A_SECOND = 10**6
MICROS_A_DAY = 86_400 * MICROS_A_SECOND
START_OF_TIME = -62_135_596_800_000_000  # 0001-01-01, in microseconds from 1970
END_OF_TIME = 253_402_300_799_999_999  # 9999-12-31 23:59:59.999999
INFINITIES = {"INFINITY": END_OF_TIME, "+INFINITY": END_OF_TIME, "-INFINITY": START_OF_TIME}
MAX_OFFSET_SECONDS = 18 * 3600
MAX_TIME_HOURS = 838  # MySQL's TIME is a duration too

MONTHS = ["JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC"]
MONTH_NAME = (
    r"(?P<month>JAN(UARY)?|FEB(RUARY)?|MAR(CH)?|APR(IL)?|MAY|JUNE?|JULY?|AUG(UST)?|SEP(T|TEMBER)?|OCT(OBER)?"
    r"|NOV(EMBER)?|DEC(EMBER)?)"
)
WEEKDAY = re.compile(r"\A(MON|TUE|WED|THU|FRI|SAT|SUN)[A-Z]*,? +")
DAYS = [
    re.compile(pattern, re.ASCII)
    for pattern in (
        r"(?P<year>\d{4})-(?P<month>\d\d?)-(?P<day>\d\d?)",
        r"(?P<year>\d{4})[/.](?P<month>\d\d?)[/.](?P<day>\d\d?)",
        r"(?P<year>\d{4})(?P<month>\d\d)(?P<day>\d\d)",
        rf"{MONTH_NAME}\.?[- ](?P<day>\d\d?)(ST|ND|RD|TH)?,?[- ](?P<year>\d{{4}}),?",
        rf"(?P<day>\d\d?)(ST|ND|RD|TH|\.)?[-/ ]{MONTH_NAME}[.,]?[-/ ](?P<year>\d{{4}}),?",
    )
]
YEAR_LAST = re.compile(r"(\d\d?)[-/.](\d\d?)[-/.](\d{4})(?!\d)", re.ASCII)
COMPACT = re.compile(r"\A(\d{8})[T ]?(\d\d)(\d\d)(\d\d)(?!\d)", re.ASCII)

SPACE = r"[^\S\r\n]"
CLOCK = (
    r"(?P<hour>[0-9][0-9]?):(?P<minute>[0-5][0-9])(:(?P<second>[0-5][0-9])([.,](?P<fraction>[0-9]+))?)?"
    rf"({SPACE}?(?P<half>[AP])\.?M\.?)?"
)
ZONE = r"Z|UTC|GMT|(?P<sign>[+-])(?P<hours>[0-9]{2})(:?(?P<minutes>[0-5][0-9])(:(?P<seconds>[0-5][0-9]))?)?"
TIME_OF_DAY = re.compile(CLOCK)
DURATION = re.compile(r"(?P<sign>-?)(?P<hours>\d{1,3})(?P<rest>:\d\d:\d\d(\.\d+)?)", re.ASCII)
AFTER_THE_DAY = re.compile(rf"(,?{SPACE}+|T){CLOCK}( ?({ZONE}))?")

Member: TypeAlias = "str | list[Member] | dict[str, Member] | None"

BOUNDS = re.compile(r"\A(\[-?\d+:-?\d+\])+=")  # of an array that does not start at 1
ARRAY_TOKEN = re.compile(r'(?s)[{},]|"[^"\\]*(?:\\.[^"\\]*)*"|[^{},"]+|"')


class AmbiguousError(ValueError):
    """A text can be read in two ways. The message names the setting that decides."""


@dataclass(frozen=True)
class Speller:
    """Reads texts as the Python values that Arrow takes for the stored type, and counts the adjusted ones."""

    settings: Settings
    point_is_ambiguous: bool = False
    adjusted: Counter[str] = field(default_factory=Counter)

    @property
    def point_may_separate_thousands(self) -> bool:
        return self.settings.decimal_mark == "," or (self.point_is_ambiguous and self.settings.decimal_mark is None)

    def read(self, text: str, kind: pa.DataType) -> object:
        """Return the value that a text spells. Raises ValueError."""
        if kind == pa.string():
            return text
        text = text.rstrip(END_OF_DOS_FILE).strip()
        if len(text) <= 4 and text.lower() in NULL_WORDS:
            return None
        if kind == pa.binary() or pa.types.is_fixed_size_binary(kind):
            return _read_hex(text, kind)
        if not text:
            return None
        if pa.types.is_nested(kind):
            # JSON and PostgreSQL write a point, whatever the file round them does.
            inner = Speller(replace(self.settings, decimal_mark="."), adjusted=self.adjusted)
            return inner._read_member(_read_literal(text, is_array=pa.types.is_list(kind)), kind)
        return self._read_primitive(text, kind)

    def _read_primitive(self, text: str, kind: pa.DataType) -> object:
        if pa.types.is_timestamp(kind):
            return _read_timestamp(text, self.settings.date_order, self.adjusted)
        if pa.types.is_date(kind):
            return _read_date(text, self.settings.date_order, self.adjusted)
        if kind == TIME:
            return _read_time(text, self.adjusted)
        if pa.types.is_boolean(kind):
            if not TRUE.fullmatch(text) and not FALSE.fullmatch(text):
                raise ValueError("not a boolean")
            return bool(TRUE.fullmatch(text))
        if kind == pa.uuid():
            if not re.fullmatch(UUID, text):
                raise ValueError("not a UUID")
            return text.lower()
        return _read_number(text, kind, self.settings.decimal_mark, self.point_is_ambiguous)

    def _read_member(self, member: Member, kind: pa.DataType) -> object:
        """Return the value of a JSON document or an array literal, or of a part of one."""
        if member is None:
            return None
        if isinstance(member, str):
            return self.read(member, kind)
        if kind == pa.string():
            return _write_literal(member)
        if isinstance(member, list) and pa.types.is_list(kind):
            return [self._read_member(element, kind.value_type) for element in member]
        if isinstance(member, dict) and pa.types.is_map(kind):
            entries = {self.read(k, kind.key_type): self._read_member(v, kind.item_type) for k, v in member.items()}
            if None in entries or len(entries) < len(member):
                raise ValueError("a key is null or repeated")
            return list(entries.items())
        if isinstance(member, dict) and pa.types.is_struct(kind):
            given = {field_for(kind, name): value for name, value in member.items() if value is not None}
            if None in given:
                raise ValueError("a field is unknown")
            return {part.name: self._read_member(given.get(part.name), part.type) for part in kind}
        raise ValueError("nested in another way")


def field_for(struct: pa.DataType, name: str) -> str | None:
    """Return the struct's field that a source's name stands for."""
    if name in struct.names:
        return name
    return next((known for known in struct.names if simplified(known) == simplified(name)), None)


def _read_hex(text: str, kind: pa.DataType) -> bytes | None:
    is_fixed = pa.types.is_fixed_size_binary(kind)
    if is_fixed and not text:
        return None
    digits = text[2:] if text[:2].lower() in ("0x", "\\x") else text
    data = bytes.fromhex(digits)
    if 2 * len(data) != len(digits) or (is_fixed and len(data) != kind.byte_width):
        raise ValueError("not hex of that length")
    return data


def _read_number(text: str, kind: pa.DataType, mark: str | None, point_is_ambiguous: bool) -> int | float | Decimal:
    """Return the number that a text spells. Raises ValueError unless the type holds it."""
    if pa.types.is_floating(kind) and NOT_FINITE.fullmatch(text):
        return float(text)
    if pa.types.is_integer(kind) and text.lower() in FLAGS:
        return FLAGS[text.lower()]
    # No writer gives a whole number three decimals, so there too a point may separate thousands.
    text = _standard_marks(_standard_signs(text), mark, point_is_ambiguous or pa.types.is_integer(kind))
    if not re.fullmatch(NUMBER, text):
        raise ValueError("not a number")
    if pa.types.is_decimal(kind):
        return _exact(text, kind.precision, kind.scale)
    if pa.types.is_integer(kind):
        whole, limit = int(_exact(text, 19, 0)), 2 ** (kind.bit_width - 1)
        if not -limit <= whole < limit:
            raise ValueError("out of range")
        return whole
    if abs(float(text)) >= (FLOAT_OVERFLOW if kind == pa.float32() else math.inf):
        raise ValueError("out of range")
    nearest = np.float32(text) if kind == pa.float32() else np.float64(text)
    # A fraction is rounded, as the type implies. A whole number must stay itself, and no number may become zero.
    must_be_exact = not nearest or re.fullmatch(LONG_WHOLE, text)
    if must_be_exact and Decimal(text) not in (Decimal(float(nearest)), Decimal(str(nearest))):
        raise ValueError("too many digits")
    return float(nearest)


def _exact(text: str, precision: int, scale: int) -> Decimal:
    try:
        return Decimal(text).quantize(
            Decimal(f"1e-{scale}"), context=Context(precision, traps=[Inexact, InvalidOperation])
        )
    except ArithmeticError:
        raise ValueError("too many digits") from None


def _standard_signs(text: str) -> str:
    """Rewrite a typographic minus, an accountant's brackets, and spaces or apostrophes between thousands."""
    text = text.replace("\u2212", "-")
    if negative := NEGATIVE.fullmatch(text):
        text = "-" + (negative[1] or negative[2])
    return THOUSANDS_GAP.sub("", text)


def _standard_marks(text: str, mark: str | None, point_is_ambiguous: bool) -> str:
    """Rewrite the number with a point before its fraction, and nothing between its thousands."""
    if mark is None:
        has_one_point = re.fullmatch(ONE_POINT, text)
        if re.fullmatch(ONE_COMMA, text) or (has_one_point and point_is_ambiguous):
            raise AmbiguousError("is ambiguous. Set `source.decimal_mark` to '.' or ','")
        if has_one_point:
            return text
    if mark != "," and ENGLISH.fullmatch(text):
        return text.replace(",", "")
    if mark != "." and CONTINENTAL.fullmatch(text):
        return text.replace(".", "").replace(",", ".")
    return text


def _read_timestamp(text: str, date_order: str | None, adjusted: Counter[str]) -> int | None:
    """Return the microseconds from 1970 in UTC, or None for a zero date. Raises ValueError."""
    text = text.upper()
    if text in INFINITIES:
        adjusted["infinite"] += 1
        return INFINITIES[text]
    day, clock = _day_and_clock(text, date_order, adjusted)
    if day is None:
        return None
    return day * MICROS_A_DAY + (_micros(clock, adjusted) - _offset_micros(clock) if clock else 0)


def _read_date(text: str, date_order: str | None, adjusted: Counter[str]) -> int | None:
    """Return the days from 1970, or None for a zero date. Raises ValueError, also for any time but midnight."""
    text = text.upper()
    if text in INFINITIES:
        adjusted["infinite"] += 1
        return INFINITIES[text] // MICROS_A_DAY
    day, clock = _day_and_clock(text, date_order, adjusted)
    if day is not None and clock and (_micros(clock, adjusted) or _offset_micros(clock)):
        raise ValueError("not midnight")
    return day


def _read_time(text: str, adjusted: Counter[str]) -> str:
    """Return a time as `HH:MM:SS`, with any fraction but no trailing zeros. Raises ValueError.

    MySQL's may be negative, or pass 24 hours.
    """
    if text == "24:00":  # PostgreSQL's end of the day
        return "24:00:00"
    sign, hours = "", 0
    if duration := DURATION.fullmatch(text):
        sign, hours, text = duration["sign"], int(duration["hours"]), "0" + duration["rest"]
    clock = TIME_OF_DAY.fullmatch(text.upper())
    if not clock or hours > MAX_TIME_HOURS:
        raise ValueError("not a time")
    seconds, micros = divmod(_micros(clock, adjusted), MICROS_A_SECOND)
    whole = f"{sign}{hours + seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
    return whole + f".{micros:06}".rstrip(".0")


def _day_and_clock(text: str, order: str | None, adjusted: Counter[str]) -> tuple[int | None, re.Match[str] | None]:
    year, month, day, rest = _split_day(COMPACT.sub(r"\1 \2:\3:\4", WEEKDAY.sub("", text)), order)
    clock = AFTER_THE_DAY.fullmatch(rest)
    if (rest and not clock) or month > 12 or day > 31:
        raise ValueError("not a date")
    if month == 0 or day == 0:  # MySQL's way to say that there is no date
        adjusted["zero_date"] += 1
        return None, None
    return int(np.datetime64(f"{year:04}-{month:02}-{day:02}").astype(np.int64)), clock


def _split_day(text: str, order: str | None) -> tuple[int, int, int, str]:
    """Return the year, month and day that a text starts with, and the rest of it."""
    for spelling in DAYS:
        if found := spelling.match(text):
            month = int(found["month"]) if found["month"].isdigit() else MONTHS.index(found["month"][:3]) + 1
            return int(found["year"]), month, int(found["day"]), text[found.end() :]
    found = YEAR_LAST.match(text)
    if not found:
        raise ValueError("not a date")
    first, second, year = map(int, found.groups())
    if order is None and first != second and max(first, second) <= 12:
        raise AmbiguousError("is ambiguous. Set `source.date_order` to dmy or mdy")
    is_day_first = order == "dmy" if order else first > 12
    month, day = (second, first) if is_day_first else (first, second)
    return year, month, day, text[found.end() :]


def _micros(clock: re.Match[str], adjusted: Counter[str]) -> int:
    """Return the microseconds from midnight."""
    hour, fraction = int(clock["hour"]), clock["fraction"] or ""
    if hour > 23 or (clock["half"] and not 1 <= hour <= 12):
        raise ValueError("no such hour")
    if clock["half"]:
        hour = hour % 12 + (12 if clock["half"] == "P" else 0)
    if fraction[6:].strip("0"):
        adjusted["cut"] += 1
    seconds = hour * 3600 + int(clock["minute"]) * 60 + int(clock["second"] or 0)
    return seconds * MICROS_A_SECOND + int(fraction[:6].ljust(6, "0"))


def _offset_micros(clock: re.Match[str]) -> int:
    seconds = int(clock["hours"] or 0) * 3600 + int(clock["minutes"] or 0) * 60 + int(clock["seconds"] or 0)
    if seconds > MAX_OFFSET_SECONDS:
        raise ValueError("no such zone")
    return (-seconds if clock["sign"] == "-" else seconds) * MICROS_A_SECOND


class Bare(str):
    """A JSON number or boolean, kept as it was written so that no digit is lost."""


def _read_literal(text: str, is_array: bool) -> Member:
    """Return the lists, dicts and texts in JSON, or in a PostgreSQL array like `{1,NULL,"a b"}`. Raises ValueError."""
    try:
        if is_array and (literal := BOUNDS.sub("", text)).startswith("{"):
            text = _array_as_json(literal)
        member = _with_bare_booleans(json.loads(text, parse_int=Bare, parse_float=Bare, parse_constant=Bare))
    except RecursionError:
        raise ValueError("nested too deeply") from None
    if isinstance(member, str):
        raise ValueError("not nested")
    if "\\u" in text:
        _write_literal(member).encode()  # refuses half of a surrogate pair, which is no text
    return member


def _write_literal(member: Member) -> str:
    """Return the member as compact JSON."""
    if isinstance(member, list):
        return "[" + ",".join(map(_write_literal, member)) + "]"
    if isinstance(member, dict):
        return "{" + ",".join(f"{_write_literal(name)}:{_write_literal(value)}" for name, value in member.items()) + "}"
    return str(member) if isinstance(member, Bare) else json.dumps(member, ensure_ascii=False)


def _with_bare_booleans(member: "Member | bool") -> Member:
    if isinstance(member, bool):
        return Bare(json.dumps(member))
    if isinstance(member, list):
        return [_with_bare_booleans(element) for element in member]
    if isinstance(member, dict):
        return {name: _with_bare_booleans(value) for name, value in member.items()}
    return member


def _array_as_json(literal: str) -> str:
    """Rewrite an array literal token by token. The JSON parser then judges whether they are in order."""
    marks = {"{": "[", "}": "]", ",": ",", '"': "unclosed", "NULL": "null", "": ""}
    parts = []
    for token in (one.strip(string.whitespace) for one in ARRAY_TOKEN.findall(literal)):  # other spaces are text
        if token.upper() in marks:
            parts.append(marks[token.upper()])
        else:
            element = re.sub(r"(?s)\\(.)", r"\1", token[1:-1]) if token.startswith('"') else token
            parts.append(json.dumps(element, ensure_ascii=False))
    return "".join(parts)
