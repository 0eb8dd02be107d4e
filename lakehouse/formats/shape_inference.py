"""Infer the shape that reads some files rightly, from their reports: new columns, types, encodings and defaults."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

import pyarrow as pa

from lakehouse.columns import column_types
from lakehouse.columns.column_types import MAX_COLUMNS, MAX_PRECISION, are_flags, common, widens
from lakehouse.errors import UnreadableFileError
from lakehouse.formats.debezium import encodings
from lakehouse.formats.dms.csv import NULL_WORDS
from lakehouse.formats.file_report import Clue, ColumnStats, Default, Digits, FileReport
from lakehouse.formats.shape import Column, Settings, Shape

SURPRISES_TO_HOLD = 3
"""One or two odd values may be just that."""

LEFT_OPEN = "Empty texts are null as well, and earlier rows may hold the word."


@dataclass(frozen=True)
class Inferred:
    """A shape, and what the files left in doubt."""

    shape: Shape
    held: dict[str, str] = field(default_factory=dict)
    """Why each of these files cannot be taken, by its path."""
    warnings: dict[str, str] = field(default_factory=dict)
    """What may be wrong with each of these columns, and the cure."""


def infer_shape(shape: Shape, reports: Sequence[FileReport]) -> Inferred:
    """Return the shape that reads these files rightly. The reports are in file order, and were made with `shape`.

    If it differs in more than `stated`, the files must be read again.
    """
    held: dict[str, str] = {}
    while True:
        inferred = _inferred_once(shape, [r for r in reports if not r.held_because and r.path not in held])
        if not inferred.held:
            return replace(inferred, held=held)
        held |= inferred.held  # and start again, because a held file must not change the shape


def _inferred_once(shape: Shape, reports: Sequence[FileReport]) -> Inferred:
    columns, held = _with_types(shape, reports)
    if held:
        return Inferred(shape, held)
    all_stats: dict[str, dict[str, ColumnStats]] = {}
    for report in reports:
        for name, stats in report.columns.items():
            all_stats.setdefault(name, {})[report.path] = stats
    of_documents = {report.path for report in reports if report.has_documents}
    warnings: dict[str, str] = {}
    for name, by_path in all_stats.items():
        column = columns[name]
        if name in shape.columns and column.type != shape.columns[name].type:
            # The clues are about the old type. The next read brings new ones.
            by_path = {path: replace(stats, clues=Counter()) for path, stats in by_path.items()}
        is_settled = name in shape.confirmed and encodings.choice(column.encoding, encodings.setting_for(column.type))
        if not is_settled:
            column = _with_encoding(name, column, by_path, shape.settings, held, warnings)
        is_untyped = not column.stated and any(one.evident for path, one in by_path.items() if path not in of_documents)
        if name not in shape.columns and is_untyped:
            warnings[name] = (
                f"Nothing gives the type of `{name}`, so it is stored as the events write it, which for a date, a time "
                "or a decimal is a code. Renew the database's `schema`, or declare the column, and reload the table"
            )
        column = _with_null_word(name, column, by_path.values(), shape.settings, warnings)
        default = _default(by_path.values())
        if default and column.default is None:  # kept even if no event lacks the column yet, since one may land late
            unknown = _why_unknown(name, default)
            column = replace(column, unknown_default=unknown, default=None if unknown else default.text)
        columns[name] = column
    return Inferred(replace(shape, columns=columns), held, warnings)


def _with_types(shape: Shape, reports: Sequence[FileReport]) -> tuple[dict[str, Column], dict[str, str]]:
    """Return the columns with the files' types, and the files whose types the table cannot take."""
    columns, held = dict(shape.columns), {}
    stated_so_far: dict[str, pa.DataType] = {}
    for report in reports:
        typed = {
            name: _typed(columns.get(name), stats, stated_so_far.get(name), name in (shape.declared or ()))
            for name, stats in report.columns.items()
        }
        for name, stats in report.columns.items():
            if stats.evident and shape.declared is not None and name not in shape.declared:
                typed[name] = _with_evident(typed[name], stats.evident)
        try:
            _check_allowed(shape, columns, typed)
        except UnreadableFileError as error:
            held[report.path] = str(error)
            continue
        columns |= typed
        stated_so_far |= {name: stats.stated[-1] for name, stats in report.columns.items() if stats.stated}
    return {name: _string_if_unknown(column) for name, column in columns.items()}, held


def _check_allowed(shape: Shape, columns: dict[str, Column], typed: dict[str, Column]) -> None:
    for name, column in typed.items():
        if shape.refuses_changes and (name not in columns or column.type != columns[name].type):
            kind = column_types.spell(_string_if_unknown(column).type)
            raise UnreadableFileError(
                f"it brings `{name}` as {kind}, and `schema_changes` is refuse. Declare it in `columns`"
            )
    count = len((columns.keys() | typed.keys()) - shape.log_only)
    if count > MAX_COLUMNS and not typed.keys() <= columns.keys():
        raise UnreadableFileError(f"it would give the table {count} columns, and the limit is {MAX_COLUMNS}")


def _string_if_unknown(column: Column) -> Column:
    return replace(column, type=pa.string()) if column.type == pa.null() else column


def _typed(column: Column | None, stats: ColumnStats, last_stated: pa.DataType | None, is_chosen: bool) -> Column:
    """Return the column after one file. A new one has the null type until some file states another."""
    column = column or Column(pa.null())
    for stated in stats.stated:
        column = _with_stated(column, stated, last_stated, is_chosen)
        last_stated = stated
    return _with_digits(column, stats.digits) if stats.digits else column


def _with_evident(column: Column, evident: pa.DataType) -> Column:
    """Return the column after values without a schema. Only whole numbers tell: any other type has encodings."""
    if column.type == pa.null():
        return replace(column, type=pa.int64() if evident == pa.int32() else evident)
    if pa.types.is_integer(column.type) and evident != pa.bool_():
        return replace(column, type=common(column.type, evident))
    return column


def _with_stated(column: Column, stated: pa.DataType, last_stated: pa.DataType | None, is_chosen: bool) -> Column:
    """A column that has the source's type follows it. One that the user has given another is at most widened."""
    if column.type == pa.null():
        return replace(column, type=stated, stated=stated)
    if are_flags(column.type, stated):
        return replace(column, stated=column.stated or column.type)
    before = column.stated or stated
    follows = not is_chosen and common(column.type, before) == column.type
    all_stated = stated if column.stated is None else common(column.stated, stated)
    has_changed = follows and (column.stated not in (None, all_stated) or last_stated not in (None, stated))
    holds_both = common(column.type, all_stated if has_changed else stated)
    is_wider = widens(column.type, stated) or (pa.types.is_nested(stated) and widens(column.type, holds_both))
    return replace(column, type=holds_both if has_changed or is_wider else column.type, stated=all_stated)


def _with_digits(column: Column, digits: Digits) -> Column:
    """Return the column after a file of numbers that no decimal type is sure to hold.

    Its `stated` becomes the digits seen so far, so that a later type still holds the stored values.
    """
    is_new = column.type == pa.null()
    is_roomy = pa.types.is_decimal(column.type) and column.type.precision == MAX_PRECISION
    follows_source = column.stated is not None and common(column.type, column.stated) == column.type
    if not (is_new or is_roomy or follows_source):  # the user has declared something narrower, which stays
        return replace(column, stated=column.stated or pa.decimal128(MAX_PRECISION, digits.allowed_scale))
    precision = max(1, digits.whole + digits.scale)
    seen = pa.decimal128(precision, digits.scale) if precision <= MAX_PRECISION else pa.string()
    stated = seen if column.stated is None else common(column.stated, seen)
    if not is_new and common(column.type, stated) == column.type:
        return replace(column, stated=stated)
    if pa.types.is_decimal(stated) and (is_new or pa.types.is_decimal(column.type) or pa.types.is_integer(column.type)):
        room = MAX_PRECISION - (stated.precision - stated.scale)
        kind = pa.decimal128(MAX_PRECISION, max(stated.scale, min(digits.allowed_scale, room)))
        return replace(column, type=kind, stated=stated)
    return replace(column, type=pa.string(), stated=stated)


def _with_encoding(
    name: str,
    column: Column,
    all_stats: dict[str, ColumnStats],
    settings: Settings,
    held: dict[str, str],
    warnings: dict[str, str],
) -> Column:
    """Return the column with its encoding, and add to `held` and `warnings` where its values leave that unclear."""
    setting = encodings.setting_for(column.type)
    if setting is None:
        return column
    preference = encodings.preferred(settings, setting)
    clues = {path: stats.clues for path, stats in all_stats.items() if stats.clues}
    recorded = encodings.choice(column.encoding, setting)
    together = reduce(Counter.__add__, clues.values(), Counter[Clue]())
    if recorded and recorded == preference:  # the user has confirmed it, so whatever it cannot read is a bad row
        return column
    if setting == "decimals" and encodings.are_mixed(together, column.encoding):
        return replace(column, encoding=encodings.MIXED)
    if recorded is None:
        from_schemas = (encodings.choice(stats.encoding, setting) for stats in reversed(all_stats.values()))
        decided = encodings.decide(together, preference) if together else next(filter(None, from_schemas), None)
        if together and decided is None:
            held |= dict.fromkeys(clues, _unclear(name, together))
        return replace(column, encoding=decided) if decided else column
    for path, found in clues.items():
        against = Counter({clue: found[clue] for clue in encodings.objections(found, recorded)})
        if not against:
            continue
        other = encodings.candidates(against)[0]
        reason = (
            f"`{name}` has been written as {recorded}, but now has values that look like {other}. If the source has "
            f"changed, set `source.encodings: {{{name}: {other}}}`; if not, set `source.{setting}: {recorded}`"
        )
        if against.total() >= SURPRISES_TO_HOLD or any(recorded not in clue.possible for clue in against):
            held[path] = reason
        else:
            warnings[name] = reason
    return column


def _unclear(name: str, clues: Counter[Clue]) -> str:
    offered = encodings.candidates(clues)
    return (
        f"without a schema, the values of `{name}` could be {' or '.join(offered)}. "
        f"Say which, as in `source.encodings: {{{name}: {offered[-1]}}}`"
    )


def _default(all_stats: Iterable[ColumnStats]) -> Default | None:
    """Return the first default that the files give, as confirmed by any of them."""
    defaults = [stats.default for stats in all_stats if stats.default]
    confirmed = [one for one in defaults if one.text == defaults[0].text and not one.may_be_computed]
    return next(iter(confirmed or defaults), None)


def _why_unknown(name: str, default: Default) -> str | None:
    """Return why the rows from before a column was added may not hold its default."""
    if default.is_nullable:
        cause = "it may be null, so the events do not say whether older rows got the default"
    elif default.may_be_computed:
        cause = "its default may be computed, like a serial or now(), so the events do not say what older rows got"
    else:
        return None
    return f"`{name}` was added to the source with a default, but {cause}"


def _with_null_word(
    name: str, column: Column, all_stats: Iterable[ColumnStats], settings: Settings, warnings: dict[str, str]
) -> Column:
    """Return the column with the word that its files have shown, and add to `warnings` what that leaves open."""
    shown = (column.encoding, *(stats.encoding for stats in all_stats))
    word = next((encoding for encoding in shown if encoding in NULL_WORDS), None)
    if word is None or settings.null_value is not None:
        return column
    if not any(LEFT_OPEN in warning for warning in warnings.values()):
        warnings[name] = (
            f"`{name}` shows that the files write null as {word}, so that word is null in text columns too. "
            f"{LEFT_OPEN} Set `source.null_value: '{word}'`, or '' if the word was a slip, and reload the table"
        )
    return replace(column, encoding=word)
