"""Recognise a dump's dialect, and find the statements in it that describe tables."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from lakehouse.errors import ConfigError

# sqlglot's names for them.
POSTGRES, MYSQL, SQL_SERVER, ORACLE = "postgres", "mysql", "tsql", "oracle"

HEADERS = {
    POSTGRES: r"^-- PostgreSQL database (cluster )?dump",
    MYSQL: r"^(-- (MySQL|MariaDB|phpMyAdmin SQL) dump|/\*M?!\d)",
}
SIGNS = {
    MYSQL: r"`|\bENGINE\s*=|\bAUTO_INCREMENT\b|\b\w*int(\(\d+\))? unsigned\b|\btinyint\(|\b(long|medium)text\b",
    ORACLE: r"\bN?VARCHAR2\b|\bNUMBER\s*\(|\w\"?\s+NUMBER\s*(,|\)|NOT\b|PRIMARY\b)|\bPCTFREE\b|\bNULL ENABLE\b",
    SQL_SERVER: r"^\s*GO\s*$|\bTABLE\s+(\[|dbo\.)|\b(nvarchar|datetime2|uniqueidentifier)\b|\bIDENTITY\s*\(\d",
}

COMMENT = r"--[^\n]*|/\*.*?\*/"
STRING = r"'[^']*'"
QUOTED_NAME = r'"[^"]*"'
GO = r"^[ \t]*GO\b[ \t\d]*$"
# What may hold words or semicolons that are not the dump's own: comments, quotes, routines and data.
PASSED_OVER = {
    POSTGRES: [
        r"\bE'(?:[^'\\]|\\.|'')*+'",
        r"(?<![\w$])\$(?P<tag>(?:[^\W\d]\w*)?)\$.*?\$(?P=tag)\$",
        r"^COPY\b[^;]*\bFROM\s+stdin\b[^;]*;.*?(?:^\\\.$|\Z)",
        r"^\\[^\n]*",  # psql's own commands
        STRING,
    ],
    MYSQL: [
        r"^DELIMITER[ \t]+(?!;[ \t]*$).*?(?:^DELIMITER[ \t]+;[ \t]*$|\Z)",
        r"'(?:[^'\\]|\\.)*+'",
        r'"(?:[^"\\]|\\.)*+"',
        r"`[^`]*`",
        r"#[^\n]*",
    ],
    SQL_SERVER: [
        rf"\b(?:CREATE|ALTER)\s+(?:PROC|PROCEDURE|FUNCTION|TRIGGER)\s+(?!TO\b).*?(?={GO}|\Z)",
        r"\[[^\]]*\]",
        STRING,
    ],
    ORACLE: [
        r"^(?:REM|REMARK|PROMPT)\b[^\n]*",
        r"\bq'(?:\[.*?\]|\{.*?\}|\(.*?\)|<.*?>|(?P<mark>\S).*?(?P=mark))'",
        STRING,
    ],
}
# The scripts of SQL Server and Oracle need no semicolons.
ENDS = {POSTGRES: ";", MYSQL: ";", SQL_SERVER: f";|{GO}", ORACLE: r";|^[ \t]*/[ \t]*$"}
DESCRIPTION = (
    r"\b(?:CREATE\s+(?:OR\s+REPLACE\s+)?(?:UNLOGGED\s+)?(?:TABLE|TYPE|DOMAIN|UNIQUE\s+INDEX)|ALTER\s+TABLE)\b"
    r"(?!\s*,|\s+(?:TO|FROM)\b)"  # not the name of a privilege
)
SCHEMA_CHOICES = {POSTGRES: r"|^SET\s+search_path\b", MYSQL: r"|^USE\b"}


class Statement(NamedTuple):
    line: int
    text: str


def recognise_dialect(text: str) -> str:
    """Return the dialect that a dump's header or its words show. Plain SQL is read as PostgreSQL's."""
    for dialect, header in HEADERS.items():
        if re.search(header, text[:2000], re.IGNORECASE | re.MULTILINE):
            return dialect
    # Only strings on one line, because the dialect decides which quotes open a string.
    code = re.sub(rf"{COMMENT}|'[^'\n]*'", " ", text, flags=re.DOTALL)
    for dialect, sign in SIGNS.items():
        if re.search(sign, code, re.IGNORECASE | re.MULTILINE):
            return dialect
    return POSTGRES


def find_statements(text: str, dialect: str, name: str) -> Iterator[Statement]:
    """Yield the statements that make or alter tables and types. Raises ConfigError for a quote that never ends."""
    passed_over = "|".join([COMMENT, *PASSED_OVER[dialect], QUOTED_NAME])
    starts = DESCRIPTION + SCHEMA_CHOICES.get(dialect, "")
    marks = f"{passed_over}|(?P<start>{starts})|(?P<end>{ENDS[dialect]}|\\Z)|(?P<stray>['\"`])"
    start = None
    line, counted_to = 1, 0
    for mark in re.finditer(marks, text, re.IGNORECASE | re.MULTILINE | re.DOTALL):
        if mark.lastgroup == "stray":
            line += text.count("\n", counted_to, mark.start())
            raise ConfigError(f"{name}, line {line}: a quote here or above is never closed. Dump the schema again.")
        if mark.lastgroup not in ("start", "end"):
            continue
        if start is not None:
            line += text.count("\n", counted_to, start)
            counted_to = start
            yield Statement(line, text[start : mark.start()])
        start = mark.start() if mark.lastgroup == "start" else None
