"""What DMS and Kafka's sinks say by a file's path. No other module below `sources/` takes one apart."""

import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

from lakehouse.formats.capabilities import FORMATS
from lakehouse.formats.deliveries import OFFSET_DIGITS, Delivery, offset_order, series_of

FULL_LOAD = re.compile(r"(?i)(^|/)(segment\d+_)?load(\d[0-9a-f]*)?\b[^/]*$")
TRANSACTIONS = re.compile(r"(?i)(^|/)cdc_txn[^/]*$")
TIMED_NAME = re.compile(r"(^|/)(CDC_TXN-)?20\d{6}[^/]*$", re.ASCII)
"""DMS names a change file by its time. A name without a date in that form must not beat all that follow."""
SINK_NAME = re.compile(
    r"(?P<stream>(?P<topic>.+)[+-]\d+)[+-](?:(?P<padded>\d{10,})\..+|(?P<bare>\d+)(?:\.[a-z]\w*)*)", re.ASCII
)
DATE = re.compile(r"\d{4}-\d\d-\d\d", re.ASCII)
TOMBSTONES = re.compile(r"(^|/)tombstone/[^/]*\.keys\.[^/]*$")
"""Of a tombstone, Confluent's sink writes only the key, in a folder of its own."""

# Listings skip folders that start with an underscore, so no landed file can have one of these paths.
TRANSACTIONS_PREFIX, COMMANDS_PREFIX, STREAMS_PREFIX = "_transactions/", "_commands/", "_streams/"
SCHEMA_PREFIX, SOURCE_PREFIX = "_schema/", "_source/"
"""A file of the schema change topic is listed under this and the name of the table that it bears on."""

LAST_CHARACTER = chr(sys.maxunicode)
MAX_OFFSET = 2**62


class SinkName(NamedTuple):
    """A sink names a file TOPIC+PARTITION+OFFSET."""

    topic: str
    stream: str
    """The name as far as the partition."""
    offset: int
    is_padded: bool
    """Confluent's sink pads the offset. Aiven's does not, and makes no folder for a topic."""


def base_name(path: str) -> str:
    return path.rpartition("/")[2]


def is_parquet(path: str) -> bool:
    return path.lower().endswith((".parquet", ".parq", ".pq"))


def is_full_load(path: str, patterns: Sequence[str] | None = None) -> bool:
    """Whether the file's rows come before all changes. `patterns` is the setting `full_loads`."""
    if path.startswith((COMMANDS_PREFIX, STREAMS_PREFIX, SOURCE_PREFIX)):
        return path.startswith(COMMANDS_PREFIX)
    if patterns is None:
        return bool(FULL_LOAD.search(path))
    return any(fnmatchcase(name, pattern) for pattern in patterns for name in (path, base_name(path)))


def file_order(path: str, full_loads: Sequence[str] | None = None) -> tuple[bool, str, str]:
    """Return a key that sorts files by their names: loads first, and those named by their time last."""
    return not is_full_load(path, full_loads), _dms_order(base_name(path)), path


def is_before(path: str, is_load: bool, other_name: str) -> bool:
    """Whether a file comes before the one with this base name. Loads come first, as in `file_order`."""
    name = base_name(path)
    return name != other_name and (not is_load, _dms_order(name)) < file_order(other_name)[:2]


def sink_name(path: str, expected_topic: str | None = None) -> SinkName | None:
    """Return the parts of a name that a sink gave.

    Many a name ends in two numbers, so without padding its topic must have a dot, or be the one expected.
    """
    named = SINK_NAME.fullmatch(base_name(path))
    if not (named and (named["padded"] or "." in named["topic"] or named["topic"] == expected_topic)):
        return None
    return SinkName(named["topic"], named["stream"], int(named["padded"] or named["bare"]), bool(named["padded"]))


def kafka_place(path: str) -> tuple[str, int] | None:
    """Return the Kafka partition and the first offset that a sink has put in a file's name, unless it may be a date."""
    named = sink_name(path)
    return (named.stream, named.offset) if named and (named.is_padded or not DATE.search(base_name(path))) else None


def delivery_of(path: str, file_format: str) -> Delivery:
    """Return where a file stands among its table's others."""
    name = base_name(path)
    series = series_of(name.partition(".csv")[0])
    by_name = Delivery(name, series=series, kind=_kind(path), written_at=written_at(name))
    if not FORMATS[file_format].has_log_positions:
        return by_name._replace(order=_dms_order(name))
    if not (place := kafka_place(path)):
        return by_name
    stream, offset = place
    return by_name._replace(
        order=offset_order(stream, offset) if offset < 10 ** (OFFSET_DIGITS - 1) else name,
        stream=stream,
        offset=offset if offset < MAX_OFFSET else None,
        epoch=path.removesuffix(name),
        series=series_of(stream),
    )


def written_at(path: str) -> datetime | None:
    """Return the time in a file's name."""
    if named := re.search(r"(20[0-9]{6})-?([0-9]{6})", base_name(path)):
        with suppress(ValueError):
            return datetime.fromisoformat(f"{named[1]}T{named[2]}")
    return None


def _dms_order(name: str) -> str:
    return LAST_CHARACTER + name if TIMED_NAME.search(name) else name


def _kind(path: str) -> Literal["command", "statement", "tombstone"] | None:
    if path.startswith(COMMANDS_PREFIX):
        return "command"
    if path.startswith(SCHEMA_PREFIX):
        return "statement"
    return "tombstone" if TOMBSTONES.search(path) else None
