"""Check a database's settings against its tables. A name that misses its table would leave a private value stored."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cache, partial
from typing import Any

from lakehouse.columns.column_names import column_names, find_column
from lakehouse.config import Database
from lakehouse.config.base import misspelling_of, suggest
from lakehouse.config.database import is_pattern, unquoted
from lakehouse.errors import ConfigError

PRIVACY_SETTINGS = {"exclude_columns", "mask", "where"}
SHORTEST_MISSPELT = 5


def unmatched_table(database: Database, landed: Collection[str], awaited: Collection[str]) -> str | None:
    """Return what is wrong with the first name in `include`, `exclude` or `tables` that matches no table.

    `landed` has the source's names of the tables that have or had files, and `awaited` the schema's other tables.
    """
    known = [*landed, *awaited]
    without_schema = [name for name in awaited if "." not in name]  # as in a mysqldump
    written = [("include", name, False) for name in database.include]
    written += [("exclude", name, True) for name in database.exclude]
    written += [("tables", name, bool(PRIVACY_SETTINGS & own.keys())) for name, own in database.tables.items()]
    for setting, name, protects in written if known else ():
        schema, _, table = unquoted(name).rpartition(".")
        if (
            name in database.not_yet
            or any(database.matches(name, one) for one in known)
            or any(database.matches(table, one) for one in without_schema)
        ):
            continue
        has_schema = not schema or any(database.matches(f"{schema}.*", one) for one in known)
        # A pattern is a rule for tables to come. And without a schema, nothing says which those are.
        may_come = (is_pattern(table) and has_schema) or not (protects or database.schema_place)
        alike = [one for one in known if _resembles(table, one.lower().rpartition(".")[2])]
        if alike or not may_come:
            return (
                f"`{name}` under `{setting}` of {database.name} matches no table. {_hint(name, alike or known)}"
                "Correct or remove it. If that table is still to come, add the name to `not_yet`."
            )
    return None


def unmatched_columns(
    database: Database, tables: Collection[str], columns_of: Callable[[str], Iterator[Collection[str]]]
) -> Iterator[tuple[list[str], str]]:
    """Yield each private column that none of its tables has, as those tables and what is wrong.

    `columns_of` yields what each witness knows of a table's columns. It is asked for no more than it takes.
    """
    entries = [("defaults", database.defaults, list(tables))]
    for entry, own in database.tables.items():
        entries.append((f"tables: {entry}", own, [table for table in tables if database.matches(entry, table)]))
    for place, settings, covered in entries:
        missing = [name for name in _private_columns(settings) if name not in database.not_yet]
        seen: set[str] = set()
        witnesses = (columns for table in covered for columns in columns_of(table))
        while missing and (columns := next(witnesses, None)) is not None:
            seen.update(columns)
            names = [*columns, *column_names(columns).values()]
            missing = [name for name in missing if not find_column(name, names)]
        for name in missing if seen else ():
            text = (
                f"`{name}` is to be kept private, under `{place}` of {database.name}, but there is no such column. "
                f"{_hint(name, seen)}Correct or remove it. If that column is still to come, add the name to `not_yet`."
            )
            yield covered, text


def unprotected_copy(
    database: Database, source_name: str, others: Collection[str], columns: Callable[[], Collection[str]]
) -> str | None:
    """Return what is wrong if a table is named after one with privacy settings, and would store what they keep out.

    So are a partition, and the copy that an online schema change makes.
    """
    schema, _, table = source_name.lower().rpartition(".")
    for other in others:
        its_schema, _, its_table = other.lower().rpartition(".")
        if its_schema != schema or its_table == table or f"_{its_table}_" not in f"_{table}_":
            continue
        if has_own_settings(database, source_name, other):
            continue
        is_kept_out = any(database.matches(name, other) for name in database.exclude if not is_pattern(name))
        is_copy = is_kept_out and (table.startswith("_") or not re.search(r"[^\W\d_]", table.replace(its_table, "")))
        if is_copy or _stores_more(database, source_name, other, columns):
            return unprotected(source_name, f"may be a copy or a partition of {other}")
    return None


def unprotected_rename(
    database: Database, source_name: str, earlier_names: Collection[str], columns: Callable[[], Collection[str]]
) -> str | None:
    """Return what is wrong if a table would store what the settings of an earlier name of it keep out."""
    for other in earlier_names:
        if not has_own_settings(database, source_name, other) and _stores_more(database, source_name, other, columns):
            return unprotected(source_name, f"was renamed from {other}")
    return None


def unprotected_twin(
    database: Database, source_name: str, synced: Collection[str], columns_of: Callable[[str], Collection[str]]
) -> str | None:
    """Return what is wrong if a new table has the very columns of a private one. Most logs show no more of a rename."""
    columns = cache(partial(columns_of, source_name))
    for other in synced:
        is_private = bool(_private_columns(database.settings_of(other)))
        is_open = is_private and not has_own_settings(database, source_name, other)
        if is_open and _stores_more(database, source_name, other, columns) and columns() == columns_of(other):
            return unprotected(source_name, f"has the columns of {other}")
    return None


def refuse_partitions(database: Database, root: str, partitions: Sequence[str]) -> None:
    """Refuse a name that picks a partition without its table, since the parent's load has those rows too."""
    is_included = any(database.matches(name, root) for name in database.include)
    included = [] if is_included else database.include
    for setting, names in (("include", included), ("exclude", database.exclude), ("tables", list(database.tables))):
        for name in (name for name in names if not database.matches(name, root)):
            if partition := next((one for one in partitions if database.matches(name, one)), None):
                raise ConfigError(
                    f"`{name}` under `{setting}` of {database.name} names {partition}, which is a partition of {root}. "
                    f"They are one table here, so name {root} instead. To leave some of its rows out, give it `where`."
                )


def refuse_unknown_partition(database: Database, source_name: str, partitioned: Sequence[str]) -> None:
    """Refuse a table that the schema lacks, if it is named like a partition. Its parent's settings would miss it."""
    root = next((root for root in partitioned if source_name.lower().startswith(f"{root.lower()}_")), None)
    if root and all(database.matches(entry, root) for entry in database.entries_for(source_name)):
        raise ConfigError(
            f"{source_name} is not in the schema, and may be a partition of {root}. If it is new, renew the dump. "
            f"If it was dropped or detached, which no log shows, load {root} again and remove this one's files. "
            f"If it is a table of its own, add `{source_name}: {{}}` under `tables`."
        )


def has_own_settings(database: Database, source_name: str, other: str) -> bool:
    return not all(database.matches(entry, other) for entry in database.entries_for(source_name))


def _stores_more(database: Database, source_name: str, other: str, columns: Callable[[], Collection[str]]) -> bool:
    settings, its = database.settings_of(source_name), database.settings_of(other)
    lacking = set(_private_columns(its)) - set(_private_columns(settings))
    return its.get("where") != settings.get("where") or any(find_column(name, columns()) for name in lacking)


def unprotected(source_name: str, relation: str) -> str:
    return (
        f"{source_name} {relation}, whose privacy settings it lacks. Add it to `exclude`, or give it those settings. "
        f"If it may be stored, add `{source_name}: {{}}` under `tables`."
    )


def _private_columns(settings: Mapping[str, Any]) -> list[str]:
    return [*settings.get("exclude_columns", ()), *settings.get("mask", ())]


def _resembles(written: str, table: str) -> bool:
    if not is_pattern(written):
        return bool(misspelling_of(written, [table]))
    words = re.findall(r"[^\W_]+", written)
    letters = f"*{'*'.join(words)}*"
    own = re.findall(r"[^\W_]+", table)
    # `*_backup` is no slip for `backup_codes`, nor `*_old` for `order_hold`.
    if len(words) == 1 and written.startswith("*") != written.endswith("*"):
        own = own[-1:] if written.startswith("*") else own[:1]
    are_alike = (misspelling_of(word, own) if len(word) >= SHORTEST_MISSPELT else word in own for word in words)
    return bool(words) and (all(are_alike) or (len(words) > 1 and fnmatchcase(table, letters)))


def _hint(name: str, choices: Collection[str]) -> str:
    said = suggest(name, sorted(choices))
    return f"{said} " if len(said) < 400 else ""
