"""A recording's folder.

with-schemas/topics/…       the sink's files
without-schemas/topics/…    the same without schemas, for seeds whose events can be read so
schema.sql                  a schema dump
recording.json              how it was made, and each table's final rows; written last
"""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from lakehouse_tests.databases.comparable import comparable_row

WITH_SCHEMAS, WITHOUT_SCHEMAS, DUMP, INDEX = "with-schemas", "without-schemas", "schema.sql", "recording.json"


@dataclass
class TableRows:
    """What a table holds, as the database's own driver reads it."""

    name: str
    key: dict[str, str]  # names and SQL types
    columns: list[str]
    json_columns: list[str]
    rows: list[list]  # in the form of `comparable`

    @classmethod
    def read(cls, session, table):
        columns = [*table.key, *table.columns]
        json_columns = [name for name, column in table.columns.items() if column.type in ("json", "jsonb")]
        found = session.run(f"SELECT {', '.join(columns)} FROM {table.name}")
        rows = [comparable_row(dict(zip(columns, row, strict=True)), json_columns) for row in found]
        return cls(table.name, table.key, columns, json_columns, rows)


@dataclass
class Recording:
    folder: Path
    kind: str
    seed: int
    schema: str  # the database's, such as `public`
    dump_from: str  # `start` or `end`
    partitions: int
    readable_without_schemas: bool
    tables: list[TableRows]

    def save(self):
        fields = asdict(self)
        del fields["folder"]
        (self.folder / INDEX).write_text(json.dumps(fields))

    @classmethod
    def load(cls, folder):
        fields = json.loads((folder / INDEX).read_text())
        return cls(folder, tables=[TableRows(**table) for table in fields.pop("tables")], **fields)
