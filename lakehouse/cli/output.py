"""Print rows and meters. Values stay text: none becomes markup, a terminal code or a formula."""

from __future__ import annotations

import csv
import json
import logging
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING, TextIO

import click

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

MAX_TABLE_ROWS = 1000
FORMULA = re.compile(r"(?![+-]?[\d.]+([eE][+-]?\d+)?\Z)[=+\-@\t\r]")
ERASE_ROW_ABOVE, WRAP_OFF, WRAP_ON = "\x1b[F\x1b[J", "\x1b[?7l", "\x1b[?7h"
CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
JSON_OPTIONS = (
    "map('ignoreNullFields', 'false', 'timestampFormat', 'yyyy-MM-dd HH:mm:ss.SSSSSSXXX', "
    "'timestampNTZFormat', 'yyyy-MM-dd HH:mm:ss.SSSSSS')"
)


def print_frame(rows: DataFrame, style: str, verbatim: bool = False) -> None:
    """Spark writes the values, so that decimals and times are exact, and rows are fetched as they are printed."""
    names = rows.columns
    if not names:
        return print_json([]) if style == "json" else None
    if style == "json":
        return print_json(row[0] for row in rows.selectExpr(f"to_json(struct(*), {JSON_OPTIONS})").toLocalIterator())
    kinds = [kind for _, kind in rows.dtypes]
    texts = rows.toDF(*(f"c{index}" for index in range(len(names)))).selectExpr(
        *(f"{'hex' if kind == 'binary' else 'string'}(c{index})" for index, kind in enumerate(kinds))
    )
    print_rows(names, texts.toLocalIterator() if style == "csv" else texts.take(MAX_TABLE_ROWS + 1), style, verbatim)


def print_records(records: Sequence[Mapping[str, object]], style: str) -> None:
    if style == "json":
        return print_json(map(json.dumps, records))
    rows = ([", ".join(value) if isinstance(value, list) else value for value in record.values()] for record in records)
    print_rows(list(records[0]) if records else [], rows, style)


def print_json(objects: Iterable[str]) -> None:
    opening = "["
    for text in objects:
        click.echo(f"{opening}\n{text}", nl=False)
        opening = ","
    click.echo("[]" if opening == "[" else "\n]")


def print_rows(names: Sequence[str], rows: Iterable[Sequence[object]], style: str, verbatim: bool = False) -> None:
    if style == "csv":
        writer = csv.writer(sys.stdout)
        for row in (row for part in ([names], rows) for row in part):
            writer.writerow(f"'{v}" if not verbatim and isinstance(v, str) and FORMULA.match(v) else v for v in row)
        return
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in names:
        table.add_column(Text(printable(name)), overflow="fold")
    remaining = iter(rows)
    for row in islice(remaining, MAX_TABLE_ROWS):
        table.add_row(*(Text("NULL", "dim") if value is None else Text(printable(str(value))) for value in row))
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)
    if next(remaining, None) is not None:
        click.echo(f"These are the first {MAX_TABLE_ROWS} rows. Use --format csv or json for all.", err=True)


class Terminal(logging.StreamHandler[TextIO]):
    """Standard error, if it is a terminal: the meters' lines stay below what is logged, and go when they end."""

    _drawn = 0

    def format(self, record: logging.LogRecord) -> str:
        return self._replacing([]) + super().format(record)  # the next tick draws them again

    def show(self, lines: list[str]) -> None:
        self.acquire()
        try:
            with suppress(OSError):  # the work outlives a terminal that was closed
                self.stream.write(self._replacing(lines))
                self.flush()
        finally:
            self.release()

    def _replacing(self, lines: list[str]) -> str:
        """Return the codes that draw these lines over the last ones. They do not wrap, so each takes one row."""
        erase, self._drawn = ERASE_ROW_ABOVE * self._drawn, len(lines)
        return erase + "".join(f"{WRAP_OFF}{printable(line)}{WRAP_ON}\n" for line in lines)


def printable(text: str) -> str:
    return CONTROL.sub(lambda found: repr(found[0])[1:-1], text)
