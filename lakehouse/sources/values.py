"""Text to typed values, exactly or not at all: nothing is rounded, cut short or guessed."""

from lakehouse.config.types import family, parameters, spark_type
from lakehouse.iceberg import sql

DAY = r"\d{4}-\d\d?-\d\d?"
CLOCK = r"\d\d?:\d\d(:\d\d(\.\d{1,6}0*)?)?"
ZONE = r"Z|UTC|GMT|[+-]\d\d(:?\d\d)?"
# What DMS writes, spelt without counts or optional parts, which Java matches faster.
DMS_MOMENT = r"\d\d\d\d-\d\d-\d\d \d\d:\d\d:\d\d(?:\z|\.\d\d\d\d\d\d)"
NUMBER = r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,3})?"


def matches(text: str, pattern: str) -> str:
    anchored = rf"\A(?:{pattern})\z"
    return f"{text} RLIKE {sql.text(anchored)}"


def part(text: str, pattern: str, group: int = 1) -> str:
    return f"regexp_extract({text}, {sql.text(pattern)}, {group})"


def parse(text: str, column_type: str, careful: bool) -> str:
    """SQL for the value, which is null where the text does not spell one in standard form."""
    target = spark_type(column_type)
    match family(column_type):
        case "string":
            return text
        case "int" | "bigint":
            plain = f"try_cast({text} AS {target})"
            return f"coalesce({plain}, try_cast({_exact_decimal(text, 38, 0)} AS {target}))" if careful else plain
        case "decimal":
            precision, scale = parameters(column_type)
            if careful:
                return _exact_decimal(text, precision, scale)
            fits = matches(text, rf"[+-]?\d+(\.\d{{0,{scale}}})?")
            return f"IF({fits}, try_cast({text} AS {target}), NULL)"
        case "float" | "double":
            value = f"try_cast({text} AS {target})"
            finite = f"{matches(text, NUMBER)} AND abs({value}) < double('inf')"
            return f"IF({finite} OR {matches(text, '(?i)nan|[+-]?inf(inity)?')}, {value}, NULL)"
        case "boolean":
            return f"try_cast({text} AS boolean)"
        case "date":
            midnight = DAY + r"([ T]0?0:00(:00(\.0+)?)?Z?)?"
            return f"IF({matches(text, midnight)}, try_cast({text} AS date), NULL)"
        case "timestamp" | "timestamptz":
            moment = rf"{DAY}([ T]{CLOCK})?|{DAY}[ T]\d\d?:\d\d:\d\d(\.\d{{1,6}}0*)? ?({ZONE})"
            return (
                f"CASE WHEN {matches(text, DMS_MOMENT)} THEN try_cast({text} AS {target}) "
                f"WHEN {matches(text, moment)} THEN CAST(try_cast({text} AS timestamp) AS {target}) END"
            )
        case "time":
            moment = f"IF({matches(text, CLOCK)}, try_cast('1970-01-01 ' || {text} AS timestamp_ntz), NULL)"
            return f"substring(string({moment}), 12)"
        case "uuid":
            return f"IF({matches(text, '(?i)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}')}, lower({text}), NULL)"
        case _:
            count = "".join(f"{{{size}}}" for size in parameters(column_type)) or "*+"
            prefix = r"(?i)\A(0x|\\x)"
            digits = f"regexp_replace({text}, {sql.text(prefix)}, '')"
            return f"IF({matches(digits, f'(?i)(?:[0-9a-f]{{2}}){count}')}, unhex({digits}), NULL)"


def _exact_decimal(text: str, precision: int, scale: int) -> str:
    places = "length(rtrim('0', " + part(text, r"\.(\d*)") + "))"
    exponent = f"coalesce(try_cast({part(text, '[eE](.*)')} AS int), 0)"
    exact = f"{matches(text, NUMBER)} AND {places} - {exponent} <= {scale}"
    return f"IF({exact}, try_cast({text} AS decimal({precision},{scale})), NULL)"
