"""Make files for a test, and put them in a folder."""

import io

import pyarrow as pa
from pyarrow.parquet import write_table


def parquet(**columns):
    file = io.BytesIO()
    write_table(pa.table(columns), file)
    return file.getvalue()


def land(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
