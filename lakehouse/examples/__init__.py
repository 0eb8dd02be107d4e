"""The shipped examples: a configuration, and the files that DMS or Debezium would write for it."""

from collections.abc import Mapping
from pathlib import Path

CONFIG = Path(__file__).with_name("lakehouse.yaml")


def land(project: Path, source: str, files: Mapping[str, str]) -> None:
    """Write the files that are not there yet to the landing folder of a table or a database."""
    for name, content in files.items():
        file = project / "landing" / source / name
        file.parent.mkdir(parents=True, exist_ok=True)
        if not file.exists():
            file.write_text(content, encoding="utf-8")
