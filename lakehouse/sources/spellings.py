"""Other spellings of numbers, dates and booleans, rewritten to the standard form that `values.py` reads.

An ambiguous spelling is made unreadable, and `ambiguity` names the setting that would decide it.
"""

from collections.abc import Callable

from lakehouse.config import Source
from lakehouse.config.types import family
from lakehouse.iceberg import sql
from lakehouse.sources.values import matches, part

Step = Callable[[str], str]

NUMBERS = ("int", "bigint", "decimal", "float", "double")
DAYS = ("date", "timestamp", "timestamptz")
NULL_WORDS = r"(?i)|null|\\N"
MONTH = r"jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?"  # noqa: E501
DAY_AND_MONTH = r"\A(\d\d?)[-/.](\d\d?)[-/.](\d{4})(?!\d)"
ONE_COMMA, ONE_POINT = r"[+-]?[1-9]\d{0,2},\d{3}", r"[+-]?[1-9]\d{0,2}\.\d{3}"
UNDECIDED = "'?'"


def steps(column_type: str, source: Source, point_is_ambiguous: bool) -> list[Step]:
    """Rewrites to apply in turn, each from SQL to SQL."""
    kind = family(column_type)
    if kind == "string":
        return []
    trim = _replace(r"\A[\s\h]+|[\s\h]+\z", "")
    blank = NULL_WORDS.replace("|", "", 1) if kind == "binary" else NULL_WORDS
    common: list[Step] = [lambda text: f"IF({matches(trim(text), blank)}, NULL, {trim(text)})"]
    if kind in NUMBERS:
        return [*common, _plain_signs, lambda text: _plain_marks(text, kind, source, point_is_ambiguous)]
    if kind in DAYS:
        return [
            *common,
            _day_before_month_name,
            _month_number,
            lambda t: _year_first(t, source),
            _full_clock,
            _hours_24,
        ]
    if kind == "time":
        return [*common, _full_clock, _hours_24]
    if kind == "boolean":
        return [*common, lambda text: _replace(r"(?i)\A(off|0\.0+)\z", "0")(_replace(r"(?i)\A(on|1\.0+)\z", "1")(text))]
    return common


def ambiguity(text: str, column_type: str, source: Source, point_is_ambiguous: bool) -> str:
    """SQL for the cure, if the text was refused because it can be read in two ways."""
    kind = family(column_type)
    if kind in NUMBERS and not source.decimal_mark:
        condition, cure = _is_unclear_number(f"trim({text})", kind, point_is_ambiguous), "decimal_mark` to '.' or ','"
    elif kind in DAYS and not source.date_order:
        condition, cure = f"trim({text}) RLIKE {sql.text(DAY_AND_MONTH)}", "date_order` to dmy or mdy"
    else:
        return "NULL"
    return f"IF({condition}, {sql.text(f'is ambiguous. Set `source.{cure}')}, NULL)"


def _replace(pattern: str, replacement: str) -> Step:
    return lambda text: f"regexp_replace({text}, {sql.text(pattern)}, {sql.text(replacement)})"


def _plain_signs(text: str) -> str:
    """A typographic minus, an accountant's brackets, and spaces or apostrophes between thousands."""
    text = _replace(r"\A\(([\d.,]+)\)\z|\A([\d.,]+)-\z", "-$1$2")(f"replace({text}, '\u2212', '-')")
    return _replace(r"(?<=\d)[\h'\u2019](?=\d{3}(?!\d))", "")(text)


def _is_unclear_number(text: str, kind: str, point_is_ambiguous: bool) -> str:
    # No writer gives a whole number three decimals, so there too a point may separate thousands.
    return matches(text, f"{ONE_COMMA}|{ONE_POINT}" if point_is_ambiguous or kind in ("int", "bigint") else ONE_COMMA)


def _plain_marks(text: str, kind: str, source: Source, point_is_ambiguous: bool) -> str:
    english = matches(text, r"[+-]?[1-9]\d{0,2}(,\d\d)*(,\d{3})+(\.\d*)?")
    continental = matches(text, r"[+-]?([1-9]\d{0,2}(\.\d{3})+(,\d*)?|\d*,\d+([eE][+-]?\d+)?)")
    from_english, from_continental = f"replace({text}, ',', '')", f"translate({text}, ',.', '.')"
    if source.decimal_mark == ".":
        return f"IF({english}, {from_english}, {text})"
    if source.decimal_mark == ",":
        return f"IF({continental}, {from_continental}, {text})"
    return (
        f"CASE WHEN {_is_unclear_number(text, kind, point_is_ambiguous)} THEN {UNDECIDED} "
        f"WHEN {matches(text, ONE_POINT)} THEN {text} WHEN {english} THEN {from_english} "
        f"WHEN {continental} THEN {from_continental} ELSE {text} END"
    )


def _day_before_month_name(text: str) -> str:
    """`Wed, June 12th, 2024` and `12-Jun-2024` both become `12 Jun 2024`."""
    text = _replace(r"(?i)\A(mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +", "")(text)
    text = _replace(rf"(?i)\A({MONTH})\.?[- ](\d\d?)(?:st|nd|rd|th)?,?[- ](\d{{4}}),?", "$2 $1 $3")(text)
    return _replace(rf"(?i)\A(\d\d?)(?:st|nd|rd|th|\.)?[-/ ]({MONTH})[.,]?[-/ ](\d{{4}}),?", "$1 $2 $3")(text)


def _month_number(text: str) -> str:
    named = rf"(?is)\A(\d\d?) ({MONTH}) (\d{{4}})(.*)"
    month = f"find_in_set(lower(left({part(text, named, 2)}, 3)), 'jan,feb,mar,apr,may,jun,jul,aug,sep,oct,nov,dec')"
    rewritten = f"{part(text, named, 3)} || '-' || {month} || '-' || {part(text, named, 1)} || {part(text, named, 4)}"
    return f"IF({text} RLIKE {sql.text(named)}, {rewritten}, {text})"


def _year_first(text: str, source: Source) -> str:
    first, second = (f"try_cast({part(text, DAY_AND_MONTH, group)} AS int)" for group in (1, 2))
    dmy, mdy = _replace(DAY_AND_MONTH, "$3-$2-$1")(text), _replace(DAY_AND_MONTH, "$3-$1-$2")(text)
    decided = {"dmy": dmy, "mdy": mdy}.get(source.date_order or "")
    ordered = decided or (
        f"CASE WHEN NOT {text} RLIKE {sql.text(DAY_AND_MONTH)} THEN {text} "
        f"WHEN {first} > 12 OR {first} = {second} THEN {dmy} WHEN {second} > 12 THEN {mdy} ELSE {text} END"
    )
    ordered = _replace(r"\A(\d{4})[/.](\d\d?)[/.](\d\d?)", "$1-$2-$3")(ordered)
    ordered = _replace(r"\A(\d{4})(\d\d)(\d\d)[T ]?(\d\d)(\d\d)(\d\d)(?!\d)", "$1-$2-$3 $4:$5:$6")(ordered)
    return _replace(r"\A(\d{4})(\d\d)(\d\d)(?!\d)", "$1-$2-$3")(ordered)


def _full_clock(text: str) -> str:
    """One space before the clock, seconds always, and a point before their fraction."""
    text = _replace(r"(?<=\d)(,?\h+|T)(?=\d\d?:)", " ")(f"upper({text})")
    text = _replace(r"(?<=\A|\d )(\d\d?:\d\d)(?![:\d])", "$1:00")(text)
    return _replace(r"(?<=:\d\d),(?=\d)", ".")(text)


def _hours_24(text: str) -> str:
    clock = r"\A(.*?)(?<![\d:])(0?[1-9]|1[0-2])(:[\d:.]+)\h?([AP])\.?M\.?(.*)\z"
    hour = f"int({part(text, clock, 2)}) % 12 + IF({part(text, clock, 4)} = 'P', 12, 0)"
    rewritten = f"{part(text, clock, 1)} || ({hour}) || {part(text, clock, 3)} || {part(text, clock, 5)}"
    return f"IF({text} RLIKE {sql.text(clock)}, {rewritten}, {text})"
