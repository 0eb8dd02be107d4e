"""Note in a file's report what its events show of their columns."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import pyarrow as pa

from lakehouse.errors import UnreadableFileError
from lakehouse.sources.debezium import mongodb, scalars
from lakehouse.sources.debezium.decoding import Decoder
from lakehouse.sources.debezium.schemas import ROOMY_SCALE, Field
from lakehouse.sources.reports import Default, Digits, FileReport, Sighting
from lakehouse.sources.shape import MAX_COLUMNS, Column, Settings, Shape, column_name
from lakehouse.sources.values import as_text

MAX_LAYOUTS = 100
"""Events that leave out their nulls can have one each."""


class Names:
    """The column that each field of a file's events stands for."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.columns: dict[str, str] = {}

    def meet(self, fields: tuple[str, ...]) -> None:
        """Give a column to each new field of one event. Raises UnreadableFileError."""
        if not (new := [field for field in fields if field not in self.columns]):
            return
        taken = {self.columns[field] for field in fields if field in self.columns}
        # A document may have both `_id` and `id`, so a field with a column's very name chooses first.
        for field in sorted(new, key=lambda field: field.lower() not in self.shape.columns):
            own = field if field == mongodb.ID else column_name(field)
            free = [name for name in (self.shape.column_for(field), own) if name is not None and name not in taken]
            if not free:
                name = "a column" if self.shape.is_private else f"the column `{own}`"
                raise UnreadableFileError(f"an event names {name} twice. Remove or rename one")
            self.columns[field] = free[0]
            taken.update(filter(None, free[:1]))
        if len(self.columns) > MAX_COLUMNS and len(set(self.columns.values()) - self.shape.log_only) > MAX_COLUMNS:
            raise UnreadableFileError(f"its events have over {MAX_COLUMNS} columns, which is the limit")

    def of(self, fields: Iterable[str]) -> dict[str, list[str]]:
        """Return the columns of these fields, each with its spellings. A blank name has none."""
        spellings: dict[str, list[str]] = {}
        for field in fields:
            if name := self.columns[field]:
                spellings.setdefault(name, []).append(field)
        return spellings


def note_layouts(report: FileReport, layouts: Iterable[tuple[str, ...]]) -> None:
    """Add the sets of columns that later events have, so that the latest is last."""
    latest_first = dict.fromkeys(reversed([*report.layouts, *layouts]))
    report.layouts[:] = reversed(list(latest_first)[:MAX_LAYOUTS])


def note_schema(sighting: Sighting, field: Field) -> None:
    """Add what an event's schema says of the column."""
    if not field.is_unbounded and field.type not in sighting.stated:
        sighting.stated.append(field.type)
    sighting.encoding = field.encoding or sighting.encoding
    if field.default is not None and sighting.default is None:
        sighting.default = _default(field)


def note_digits(sighting: Sighting, field: Field | None, given: list[Any], types: set[type]) -> None:
    """Add the size of the column's numbers, if their source sets no bounds that a decimal type has."""
    if field is None and dict in types and all(value is None or scalars.is_variable_decimal(value) for value in given):
        field = Field(pa.decimal128(ROOMY_SCALE, ROOMY_SCALE), is_unbounded=True)
    if field is None or not field.is_unbounded:
        return
    whole, scale, _ = sighting.digits or (0, 0, 0)
    for value in given:
        with suppress(ValueError):  # its row is a bad one
            if value is not None:
                before, _, after = scalars.decimal_text(value, field.scale or 0).lstrip("-0").partition(".")
                if (before + after).isdigit():
                    whole, scale = max(whole, len(before)), max(scale, len(after.rstrip("0")))
    sighting.digits = Digits(whole, scale, field.type.scale)


def _default(field: Field) -> Default | None:
    parsed = Decoder(Column(field.type), field, Settings()).read([field.default], {type(field.default)})
    if parsed.faults or parsed.values.null_count:
        return None
    is_binary = parsed.values.type == pa.binary()
    text = parsed.values[0].as_py().hex() if is_binary else as_text(parsed.values)[0].as_py()
    return Default(text, field.is_nullable)
