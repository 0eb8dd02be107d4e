"""Tell from a change of the source's columns which rows it may have rewritten, since no log carries those."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

import pyarrow as pa

from lakehouse.columns.column_types import TIME_UNITS, TIMESTAMP, are_flags, common, parse, stored, widens
from lakehouse.model.definition import Definition, LoggedColumn, SourceType
from lakehouse.model.evidence import UNBOUNDED, Files, FileSchema

SIZED = re.compile(r"(?P<name>[^(]+)\((?:\d+,)?(?P<size>\d+)\).*")


class PossibleRewrite(NamedTuple):
    """A column whose stored values may no longer be the source's."""

    column: str
    text: str
    last_file: str | None = None
    """The order of the last of the new files whose rows it concerns. It concerns all that were taken before."""
    only_nulls: bool = False

    @property
    def name(self) -> str:
        """That under which it is stored as a reason why the table is out of step."""
        return f"{'default' if self.only_nulls else 'rewritten'}.{self.column}"


def in_schema(before: Definition, after: Definition, has_log_positions: bool) -> list[PossibleRewrite]:
    """Return what a newer dump, or a new look at the source, shows."""
    found: list[PossibleRewrite] = []
    for name, column in _shown(after).items():
        known = before.columns.get(name)
        # Events with a schema show the change where it happens, and a dump only later.
        if known and known.in_schema and column.in_schema and not (column.in_files and has_log_positions):
            found += _retyped(name, known.in_schema, column.in_schema, None)
        was_always_there = known and all(name in layout for layout in before.named)
        if _has_unknown_default(column) and not (known and known.unknown_default) and not was_always_there:
            found.append(PossibleRewrite(name, f"{column.unknown_default}.", only_nulls=True))
    return found


def in_files(before: Definition, after: Definition, new: Files) -> list[PossibleRewrite]:
    """Return what new files show. `after` is the definition that follows them."""
    files = new.in_order
    if new.is_reload:
        before = before.model_copy(update={"columns": {}, "named": [], "latest": []})
    found: list[PossibleRewrite] = []
    for name, column in _shown(after).items():
        found += _in_types(name, before.columns.get(name), files)
        if _has_unknown_default(column) and name in after.latest:
            lacking = [file for file in files if file.lacks(name)]
            if lacking or (before.latest and name not in before.latest):
                found.append(PossibleRewrite(name, f"{column.unknown_default}.", _last(lacking), only_nulls=True))
    if files and not new.is_reload:
        found += [*_returned(before, after, files), *_replaced(before, after, files)]
    return found


def _shown(definition: Definition) -> dict[str, LoggedColumn]:
    hidden = {*definition.privacy.unread, *definition.log_only, *definition.dropped}
    return {name: column for name, column in definition.columns.items() if name not in hidden}


def _has_unknown_default(column: LoggedColumn) -> bool:
    return bool(column.unknown_default) and column.default is None


def _last(files: Iterable[FileSchema]) -> str:
    return max((file.order for file in files), default="")


def _in_types(name: str, known: LoggedColumn | None, files: Sequence[FileSchema]) -> Iterator[PossibleRewrite]:
    """Judge each change of type in the source's order, since one that was undone has rewritten the rows all the same.

    That is not the order of the files: Kafka's partitions overlap in time, and events come again.
    """
    seen = [(known.in_files_since, known.in_files)] if known and known.in_files else []
    having: dict[SourceType, list[FileSchema]] = {}
    for file in files:
        for kind, places in file.columns[name].types.items() if name in file.columns else ():
            seen += [(place, kind) for place in places]
            having.setdefault(kind, []).append(file)
    in_turn = (kind for kind, _ in groupby(kind for _, kind in sorted(seen, key=lambda one: one[0])))
    for old, new in dict.fromkeys(pairwise(in_turn)):
        if not (are_flags(parse(old.type), parse(new.type)) and any(file.is_mysql for file in files)):
            yield from _retyped(name, old, new, _last(having.get(old, ())))


def _retyped(name: str, old: SourceType, new: SourceType, last_file: str | None) -> Iterator[PossibleRewrite]:
    units = [TIME_UNITS.index(one.encoding) for one in (old, new) if one.encoding in TIME_UNITS]
    if old.labels and new.labels and set(old.labels) - set(new.labels):
        change = "lost or renamed a label"
    elif units != sorted(units):
        change = f"went from {old.encoding} to {new.encoding}"
    elif _has_shrunk(old, new) or not _keeps_values(parse(old.type), parse(new.type), bool(new.labels)):
        was, now = (one.spelling or one.type.replace(UNBOUNDED, "numeric") for one in (old, new))
        change = f"went from {was} to {now}"
    else:
        return
    text = f"`{name}` {change} in the source, which may have rewritten its earlier values."
    yield PossibleRewrite(name, text, last_file)


def _has_shrunk(old: SourceType, new: SourceType) -> bool:
    was, now = SIZED.fullmatch(old.spelling or ""), SIZED.fullmatch(new.spelling or "")
    return bool(was and now and was["name"] == now["name"] and int(now["size"]) < int(was["size"]))


def _keeps_values(old: pa.DataType, new: pa.DataType, is_enum: bool) -> bool:
    """Whether this is a change that people make without `USING`, and that the database makes without rounding."""
    if stored(old) == stored(new) or widens(old, new):
        return True
    if pa.types.is_nested(old):
        return bool(pa.types.is_nested(common(old, new)))
    if pa.types.is_string(new):
        return not is_enum
    scales = [0 if pa.types.is_integer(one) else one.scale if pa.types.is_decimal(one) else None for one in (old, new)]
    if scales[0] is not None and scales[1] is not None:
        return scales[0] == scales[1] or 0 < scales[0] < scales[1]  # whole cents may have become fractions of a unit
    return (old, new) == (pa.date32(), TIMESTAMP)


def _returned(before: Definition, after: Definition, files: Sequence[FileSchema]) -> Iterator[PossibleRewrite]:
    """A column that is dropped and added again is empty in the source, and gets its old values back from the log."""
    vanished, named = before.vanished, set(map(tuple, before.named))
    newer = [file for file in files if file.place > before.latest_since]
    for name in _shown(after).keys() & after.latest:
        lacking = [f for f in newer if any(name not in layout and layout not in named for layout in f.layouts)]
        is_named = any(name in f.columns and (f.columns[name].types or not f.has_events) for f in newer)
        if is_named and (name in vanished or (name in before.latest and lacking)):
            text = f"`{name}` left the changes and is back, so earlier rows may not have the source's value in it."
            yield PossibleRewrite(name, text, _last(lacking))


def _replaced(before: Definition, after: Definition, files: Sequence[FileSchema]) -> Iterator[PossibleRewrite]:
    """A column that is renamed over another vanishes, and the other takes its place and its values."""
    shown, earlier = _shown(after), before.vanished
    for name, successor in after.vanished.items():
        if successor or name in earlier:
            continue
        having = [file for file in files if any(name in layout for layout in file.layouts)]
        layout = next(one for one in reversed(after.named) if name in one)
        in_front = sum(other in after.latest for other in layout[: layout.index(name)])
        heir = after.latest[in_front - 1] if in_front else None
        if heir not in shown or heir in after.key or heir not in layout:
            continue
        has_moved = sum(other in after.latest for other in layout[: layout.index(heir) + 1]) != in_front
        is_alike = _source_type(after.columns[name]) == _source_type(after.columns[heir])
        if has_moved or (is_alike and after.earliest and name not in after.earliest[1]):
            text = f"`{name}` vanished from the changes, and may have been renamed over `{heir}`."
            yield PossibleRewrite(heir, text, _last(having))


def _source_type(column: LoggedColumn) -> str:
    return column.in_files.type if column.in_files else column.type
