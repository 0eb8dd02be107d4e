"""Search every file of a warehouse for the values that a test has marked as secret."""

import fastavro
from pyarrow import parquet


def everything_stored(project):
    """Every path in the warehouse, and every file decoded."""
    for path in (project.root / "warehouse").rglob("*"):
        yield str(path.relative_to(project.root))
        if path.suffix == ".parquet":
            yield str(parquet.ParquetFile(path).read().to_pylist())
        elif path.suffix == ".avro":
            with path.open("rb") as file:
                yield str(list(fastavro.reader(file)))
        elif path.is_file():
            yield path.read_bytes().decode("latin-1")


def traces(project):
    return [text[:200] for text in everything_stored(project) if "zSecret" in text or "777777777777" in text]
