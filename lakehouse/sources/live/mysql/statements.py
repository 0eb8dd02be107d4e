"""Tell from a binlog's events, as SHOW BINLOG EVENTS lists them, what Debezium would pass over in silence."""

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

COMMENT = re.compile(r"(?s)/\*(?!M?!).*?\*/|(?m:^\s*(--|#).*?$)")
USE = re.compile(r"use `((?:[^`]|``)*)`; ")
REFERENCE = re.compile(r"(?i)\bREFERENCES\s+[^(]+")
# What can change rows without logging them: a statement that was logged as such, or one that alters a table.
CHANGES_ROWS = re.compile(
    r"(?is)\s*(INSERT|UPDATE|DELETE|REPLACE|LOAD|WITH)\b"
    r"|.*?\b((?<!ADD )PARTITION(?!\s+\S+\s+VALUES)|RENAME|TABLESPACE|CONVERT|IGNORE|MODIFY|CHANGE|REPAIR"
    r"|(CREATE|REPLACE)\s+TABLE|DROP(?!\s+(INDEX|KEY|FOREIGN|CHECK|CONSTRAINT|DEFAULT|TRIGGER)\b)"
    r"|ADD\b.*\b(DEFAULT(?!\s+NULL)|NOT\s+NULL|AUTO_INCREMENT|SERIAL|AS))\b"
)
OF_A_TRANSACTION = re.compile(r"(?i)\s*(BEGIN|COMMIT|SAVEPOINT|ROLLBACK|XA)\b")
UNDOES = re.compile(r"(?i)\s*(XA\s+)?ROLLBACK\b")


class Summary(NamedTuple):
    concerns_us: bool
    """Whether anything may have happened to the database."""
    doubted: set[str]
    """The tables whose rows may have changed otherwise than the logged rows say. One too many only costs a reading."""


def summary(events: Iterable[tuple[str, str]], schema: str, tables: Collection[str]) -> Summary:
    """Sum up events, each given by its type and its text. The tables' names start with the schema."""
    concerns_us, doubted, written = False, set[str](), set[str]()
    for kind, text in events:
        if kind == "Table_map" and (table := text.partition(" (")[2][:-1]).lower().startswith(f"{schema.lower()}."):
            concerns_us = True
            written.add(table)
        elif kind == "Xid":
            written.clear()
        elif kind in ("Query", "Execute_load_query"):
            used = USE.match(text)
            words = COMMENT.sub(" ", text[used.end() if used else 0 :])
            if undoing := UNDOES.match(words):  # the rows of a prepared transaction may be in an earlier stretch
                doubted.update(tables if undoing[1] else written)
            elif not OF_A_TRANSACTION.match(words) and (
                (used and used[1].lower() == schema.lower()) or _names(words, schema)
            ):
                concerns_us = True
                doubted.update(_changed_by(words, tables))
    return Summary(concerns_us, doubted)


def _changed_by(statement: str, tables: Collection[str]) -> list[str]:
    if re.match(r"(?i)\s*DROP\s+(DATABASE|SCHEMA)\b", statement):
        return list(tables)
    statement = REFERENCE.sub(" ", statement)
    named = [table for table in tables if _names(statement, table.partition(".")[2])]
    if re.match(r"(?i)\s*TRUNCATE\b", statement):  # it is logged, under the name as it was typed
        return [table for table in named if table.partition(".")[2] not in statement]
    return named if CHANGES_ROWS.match(statement) else []


def _names(statement: str, name: str) -> bool:
    return bool(re.search(rf"(?i)(?<!\w){re.escape(name.replace('`', '``'))}(?!\w)", statement))
