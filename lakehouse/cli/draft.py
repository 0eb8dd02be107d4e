"""Write the lakehouse.yaml for discovered tables, with each guess marked."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from lakehouse.sources.discovery.tables import FoundTable


def draft(tables: Sequence[FoundTable], folder: Path) -> str:
    lines = [
        "# Inferred from samples of the files. Check each GUESS before the first sync: a key cannot change later.",
        "warehouse: warehouse  # or s3://bucket/prefix",
        "",
        "tables:",
    ]
    return "\n".join([*lines, *(line for table in tables for line in _table(table, folder))])


def _table(table: FoundTable, folder: Path) -> Iterator[str]:
    guess = table.guess
    yield from (f"  {table.name}:", "    source:", f"      path: {_path(table.path, folder)}")
    if guess.is_debezium:
        yield "      format: debezium"
    if table.transactions_path:
        yield f"      transactions_path: {_path(table.transactions_path, folder)}"
        yield f"      table: {_scalar(table.source_table)}  # GUESS: from the folder names"
    if guess.timestamp_column:
        yield f"      timestamp_column: {_scalar(guess.timestamp_column)}  # GUESS: DMS's commit time"
    if guess.extra_columns:
        yield "      extra_columns:  # GUESS: added by DMS"
        yield from (f"        {_scalar(name)}: {kind}" for name, kind in guess.extra_columns.items())
    if guess.previous_key:
        yield f"      previous_key: {_list(guess.previous_key)}  # GUESS: the key's before-image"
    if guess.null_value:
        yield f"      null_value: {json.dumps(guess.null_value)}  # GUESS: it stands among numbers or dates"
    if guess.older_layouts:
        yield "      older_layouts:  # GUESS: some files have fewer columns"
        yield from (f"        - {_list(layout)}" for layout in guess.older_layouts)
    yield f"    key: {_list(guess.key)}  # GUESS: {guess.key_reason}"
    if guess.sequence_by:
        yield f"    sequence_by: {_scalar(guess.sequence_by)}  # GUESS: DMS's own order"
    yield "    columns:" + (
        "" if guess.is_named else "  # GUESS: the files have no header, so give these their real names"
    )
    for name, kind in guess.columns.items():
        yield f"      {_scalar(name)}: {kind}" + ("" if name in guess.stated else "  # GUESS")
    yield ""


def _path(path: str, folder: Path) -> str:
    near = not path.startswith("s3://") and Path(path).is_relative_to(folder.resolve().parent)
    return _scalar(os.path.relpath(path, folder.resolve()) if near else path)


def _scalar(text: str) -> str:
    return (
        text
        if re.fullmatch(r"[A-Za-z_./][\w./:-]*\w", text) and text.lower() not in ("null", "true", "false")
        else json.dumps(text)
    )


def _list(items: Sequence[str]) -> str:
    return f"[{', '.join(map(_scalar, items))}]"
