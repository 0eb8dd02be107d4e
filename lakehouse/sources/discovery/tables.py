"""Walk a DMS folder or bucket, and find its tables."""

import logging
import re
from typing import NamedTuple

from lakehouse.config import Config, Source
from lakehouse.errors import UnreadableFileError
from lakehouse.sources.discovery import inference, sampling
from lakehouse.sources.layout import column_name
from lakehouse.sources.listing import FULL_LOAD, TRANSACTIONS, LandedFile, Landing, file_order

logger = logging.getLogger(__name__)
DATE_FOLDER = re.compile(r"[\d_-]+|\w+=.*")
SAMPLED_FILES = 20


class FoundTable(NamedTuple):
    name: str
    path: str
    guess: inference.Guess
    source_table: str
    transactions_path: str | None


def discover(config: Config, path: str) -> list[FoundTable]:
    source = Source.model_validate({"path": path})
    landing = Landing(config, source)
    files = sorted(landing.files, key=lambda file: file_order(file.path))
    shared = next((_folder(file) for file in files if TRANSACTIONS.search(file.path)), None)
    by_folder = _by_table([file for file in files if file.size and not TRANSACTIONS.search(file.path)])
    parts = {folder: tuple(f"{source.path}/{'/'.join(folder)}".rstrip("/").split("/")) for folder in by_folder}
    last_names = [column_name(found[-1]) for found in parts.values()]
    tables = []
    for folder, group in sorted(by_folder.items()):
        logger.info("Sampling %s", "/".join(parts[folder]))
        if samples := _samples(landing, group):
            schema, table = parts[folder][-2:]
            name = column_name(f"{schema}_{table}" if last_names.count(column_name(table)) > 1 else table)
            name = re.sub(r"^(?=\d|$)", "t_", re.sub(r"[^a-z0-9_]", "_", name))
            transactions = None if shared is None else "/".join([source.path, *shared])
            tables.append(
                FoundTable(name, "/".join(parts[folder]), inference.infer(samples), f"{schema}.{table}", transactions)
            )
    return tables


def _folder(file: LandedFile) -> tuple[str, ...]:
    parts = file.path.split("/")[:-1]
    while parts and DATE_FOLDER.fullmatch(parts[-1]):
        parts.pop()
    return tuple(parts)


def _by_table(files: list[LandedFile]) -> dict[tuple[str, ...], list[LandedFile]]:
    """A folder that has only a full load, directly under one with change files, is part of a parallel load."""
    with_changes = {_folder(file) for file in files if not FULL_LOAD.search(file.path)}
    named_by_dms = {_folder(file) for file in files if re.search(r"(^|/)\d{8}-\d+\.[^/]*$", file.path)}
    tables: dict[tuple[str, ...], list[LandedFile]] = {}
    for file in files:
        folder = _folder(file)
        tables.setdefault(
            folder[:-1] if folder not in with_changes and folder[:-1] in named_by_dms else folder, []
        ).append(file)
    # Stray files above the tables' folders would make a table that contains the others.
    return {
        folder: group for folder, group in tables.items() if not any(f != folder == f[: len(folder)] for f in tables)
    }


def _samples(landing: Landing, files: list[LandedFile]) -> list[sampling.FileSample]:
    half, samples = SAMPLED_FILES // 2, []
    for file in files if len(files) <= SAMPLED_FILES else files[:half] + files[-half:]:
        try:
            with landing.open(file) as stream:
                samples.append(sampling.sample(file, stream))
        except UnreadableFileError as error:
            logger.warning("Passing over %s: %s.", file.url, error)
    return [sample for sample in samples if sample.rows]
