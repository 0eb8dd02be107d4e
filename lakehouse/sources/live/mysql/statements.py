"""Tell from a binlog's events, as SHOW BINLOG EVENTS lists them, what Debezium would pass over in silence."""

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

COMMENT = re.compile(r"(?s)/\*(?!M?!).*?\*/|(?m:^\s*(--|#).*?$)")
USE = re.compile(r"use `((?:[^`]|``)*)`; ")
# Logged in place of its rows, it may change any table through a trigger, a view or a function.
CHANGES_ANY = re.compile(r"(?i)\s*(INSERT|UPDATE|DELETE|REPLACE|LOAD|WITH|SELECT|DO|DROP\s+(DATABASE|SCHEMA))\b")
MOVES_TABLES = re.compile(r"(?is)\s*((DROP|RENAME|REPAIR)\s+TABLE|ALTER\b.*\b(RENAME|EXCHANGE))")
TARGET = re.compile(r"(?is)\s*(CREATE\s+OR\s+REPLACE|ALTER\b.*?)\s+TABLE\s+(IF\s+EXISTS\s+)?(`(``|[^`])*`|[^\s(`])+")
REWRITES = re.compile(
    r"(?is)\b(OR\s+REPLACE|(?<!ADD )PARTITION(?!\s+\S+\s+VALUES)|TABLESPACE|CONVERT|IGNORE|MODIFY|CHANGE"
    r"|DROP(?!\s+(INDEX|KEY|FOREIGN|CHECK|CONSTRAINT|DEFAULT)\b)"
    r"|ADD\b.*\b(DEFAULT(?!\s+NULL)|NOT\s+NULL|AUTO_INCREMENT|SERIAL|AS))\b"
)
OF_A_TRANSACTION = re.compile(r"(?i)\s*(BEGIN|COMMIT|SAVEPOINT|ROLLBACK|XA)\b")
UNDOES = re.compile(r"(?i)\s*(XA\s+)?ROLLBACK\b")


class Summary(NamedTuple):
    concerns_us: bool
    """Whether anything may have happened to the database."""
    doubted: dict[str, int]
    """Where each table's rows may last have changed without being logged. One too many costs a reading."""


def summary(events: Iterable[tuple[int, str, str]], schema: str, tables: Collection[str]) -> Summary:
    """Sum up events, each given by its position, type and text. The tables' names start with the schema."""
    concerns_us, doubted, written = False, dict[str, int](), set[str]()
    for position, kind, text in events:
        if kind == "Table_map" and (table := text.partition(" (")[2][:-1]).lower().startswith(f"{schema.lower()}."):
            concerns_us = True
            written.add(table)
        elif kind == "Xid":
            written.clear()
        elif kind in ("Query", "Execute_load_query"):
            used = USE.match(text)
            words = COMMENT.sub(" ", text[used.end() if used else 0 :])
            is_ours = (used and used[1].lower() == schema.lower()) or _names(words, schema)
            if undoing := UNDOES.match(words):  # the rows of a prepared transaction may be in an earlier stretch
                doubted |= dict.fromkeys(tables if undoing[1] else written, position)
            elif is_ours and not OF_A_TRANSACTION.match(words):
                concerns_us = True
                doubted |= dict.fromkeys(_changed_by(words, tables), position)
    return Summary(concerns_us, doubted)


def _changed_by(statement: str, tables: Collection[str]) -> list[str]:
    def named_in(text: str) -> list[str]:
        return [table for table in tables if _names(text, table.partition(".")[2])]

    if CHANGES_ANY.match(statement):
        return list(tables)
    if MOVES_TABLES.match(statement):
        return named_in(statement)
    if re.match(r"(?i)\s*TRUNCATE\b", statement):  # it is logged, under the name as it was typed
        return [table for table in named_in(statement) if table.partition(".")[2] not in statement]
    target = TARGET.match(statement)
    return named_in(target[0]) if target and REWRITES.search(statement) else []


def _names(statement: str, name: str) -> bool:
    return bool(re.search(rf"(?i)(?<!\w){re.escape(name.replace('`', '``'))}(?!\w)", statement))
