"""The shipped examples: a configuration, and the files that DMS would write for it."""

from collections.abc import Mapping
from pathlib import Path

CONFIG = Path(__file__).with_name("lakehouse.yaml")


def land(project: Path, table: str, files: Mapping[str, str]) -> None:
    folder = project / "landing" / table
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        if not (folder / name).exists():
            (folder / name).write_text(content, encoding="utf-8")
