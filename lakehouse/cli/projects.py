"""Commands that make a project: demo, init, register and schema."""

from __future__ import annotations

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import click

from lakehouse import examples
from lakehouse.cli.common import confirm, load, yes_option
from lakehouse.errors import ConfigError
from lakehouse.wording import counted

if TYPE_CHECKING:
    from lakehouse.config import Database
    from lakehouse.sources.files.listing import Landing
    from lakehouse.sources.schemas.source_tables import SourceTable

SCHEMA_FILE = "lakehouse.schema.json"
SCHEMA_LINE = f"# yaml-language-server: $schema={SCHEMA_FILE}\n"
DEMO_MARK = Path(".lakehouse", "demo")
folder_type = click.Path(file_okay=False, path_type=Path)


@click.command()
@click.argument("folder", metavar="[DIR]", type=folder_type, default="lakehouse-demo")
def demo(folder: Path) -> None:
    """Run the examples end to end, in a new local folder.

    Example: lakehouse demo
    """
    from lakehouse.cli import story

    if (folder / DEMO_MARK).exists() and _is_example(folder / "lakehouse.yaml"):
        for made in ("landing", "warehouse"):
            shutil.rmtree(folder / made, ignore_errors=True)
    elif folder.exists() and any(folder.iterdir()):
        raise ConfigError(f"{folder} is not empty. Name a new folder: lakehouse demo DIR")
    _write_examples(folder)
    (folder / DEMO_MARK).parent.mkdir(exist_ok=True)
    (folder / DEMO_MARK).touch()
    story.tell(folder)


@click.command()
@click.argument("folder", metavar="[DIR]", type=folder_type, default=".")
@click.option(
    "--from", "source", metavar="URL_OR_PATH", help="A database, or where DMS or a Kafka sink writes its files."
)
@click.option("--database", metavar="NAME", help="Write one entry for all its tables, and not one for each.")
@click.option("--schema", metavar="DUMP_OR_URL", help="The database's schema dump or URL, for its keys and types.")
def init(folder: Path, source: str | None, database: str | None, schema: str | None) -> None:
    """Write a project: the examples, or the database or the tables that --from has.

    Example: lakehouse init --from postgresql://lake@localhost/shop --database shop
    """
    from lakehouse.config.base import with_environment
    from lakehouse.examples import bank, products, reviews, shop
    from lakehouse.sources.schemas.reflection import is_database_url

    if database is not None and not source:
        raise ConfigError("--database needs --from, with its URL or the folder that its change files land in.")
    if schema and database is None:
        raise ConfigError("--schema needs --from PATH and --database NAME.")
    file = folder / "lakehouse.yaml"
    if file.exists() and (source or not _is_example(file)):
        raise ConfigError(f"{file} exists. Move it away, or name another folder.")
    if source and is_database_url(with_environment(source)):
        if database is None or schema:
            raise ConfigError("A database's URL needs --database NAME, and no --schema.")
        _write_live(folder, source, database)
    elif source and database is not None:
        _write_database(folder, source, database, schema)
        click.echo(f"Wrote {file}. Check any GUESS in it, then run `lakehouse sync` there.")
    elif source:
        _write_tables(folder, source)
        click.echo(f"Wrote {file}. Check each GUESS in it, the keys above all, then run `lakehouse sync` there.")
    else:
        _write_examples(folder)
        examples.land(folder, "shop", shop.FULL_LOAD | shop.CHANGES)
        examples.land(folder, "bank", bank.SNAPSHOT | bank.FIRST_HALF | bank.SECOND_HALF)
        examples.land(folder, "products", products.FULL_LOAD)
        examples.land(folder, "reviews", reviews.full_load())
        click.echo(f"Wrote {file}, with example files. Run `lakehouse sync` or `lakehouse dev` there.")


@click.command()
@yes_option
def register(yes: bool) -> None:
    """Point the catalog at the tables in this warehouse, after a move, a copy or the loss of the catalog.

    Example: lakehouse register
    """
    from lakehouse.iceberg import registry
    from lakehouse.iceberg.lake import Lake

    lake = Lake(load()).opening_older_formats()  # a warehouse that has moved cannot be upgraded first
    if entries := registry.plan(lake):
        lines = [f"  {entry.table}" + (f", which was in {entry.was_at}" if entry.was_at else "") for entry in entries]
        warning = "Stop every other process first. No other catalog may write to these folders again."
        confirm([f"This registers these tables in {lake.config.warehouse}:", *lines, warning], yes)
    registry.register(lake, entries)
    registry.require_in_order(lake)
    click.echo(f"{counted(len(entries), 'table')} registered.")


@click.command()
def schema() -> None:
    """Print the JSON Schema of lakehouse.yaml, for editors.

    Example: lakehouse schema > lakehouse.schema.json
    """
    click.echo(_schema())


def _schema() -> str:
    from lakehouse.config import Config

    return json.dumps(Config.model_json_schema(), indent=1)


def _is_example(file: Path) -> bool:
    return file.exists() and file.read_text().removeprefix(SCHEMA_LINE) == examples.CONFIG.read_text()


def _write_examples(folder: Path) -> None:
    from lakehouse.examples import shop

    if not (folder / "lakehouse.yaml").exists():
        _write_project(folder, examples.CONFIG.read_text())
    if not (folder / shop.SCHEMA_FILE).exists():
        (folder / shop.SCHEMA_FILE).write_text(shop.SCHEMA, encoding="utf-8")


def _write_tables(folder: Path, source: str) -> None:
    from lakehouse.cli import draft
    from lakehouse.config import Config
    from lakehouse.config.base import shown_place
    from lakehouse.sources.files.discovery.survey import discover

    tables = discover(Config.model_validate({}), source)
    if not tables:
        raise ConfigError(
            f"No change files were found under {shown_place(source)}. Give the folder that DMS writes to."
        )
    _write_project(folder, draft.of_tables(tables, folder))
    for table in tables:
        click.echo(f"{table.name}: {counted(len(table.guess.columns), 'column')}, key ({', '.join(table.guess.key)})")
    _print_risks(draft.entry("source", source, None), {})


def _write_database(folder: Path, source: str, name: str, schema: str | None) -> None:
    from lakehouse.cli import draft
    from lakehouse.cli.output import printable
    from lakehouse.config import Config
    from lakehouse.config.base import shown_place
    from lakehouse.sources.database_schema import read_database_schema
    from lakehouse.sources.files.discovery.survey import survey

    database = draft.entry(name, source, schema)
    described = read_database_schema(Config.model_validate({}), database)
    tables = survey(_landing(database), described.tables)
    if not tables:
        raise ConfigError(
            f"No tables were found under {shown_place(source)}. Give the folder that DMS or the sink writes to."
        )
    _write_project(folder, draft.of_database(database, tables, folder))
    for line in [*draft.findings(database, tables), *described.faults.values()]:
        click.echo(printable(line))
    _print_risks(database, described.tables)


def _write_live(folder: Path, url: str, name: str) -> None:
    """Check the server, and say what the first sync will do there. Nothing is created, there or in the warehouse."""
    from lakehouse.cli import draft
    from lakehouse.cli.output import printable
    from lakehouse.config import Config
    from lakehouse.iceberg.lake import Lake
    from lakehouse.operations import live
    from lakehouse.sources.live.live_source import LiveSource

    draft.entry(name, ".", None)
    written, to_set = draft.url_to_write(name, url)
    config = Config.model_validate({"databases": {name: {"url": written}}}, context={"root": folder})
    lake, database = Lake(config), config.databases[name]
    database.url = url
    source, obstacles = LiveSource(lake, database), live.obstacles(lake, database)
    lines = [*draft.live_tables(name, source.tables().found), *([] if obstacles else live.unfollowed(lake, database))]
    with source.server().session():
        made = source.server().footprint() or "nothing"
    lines.append(f"The first sync creates {made} there, and changes no table.")
    _write_project(folder, draft.of_live(name, written))
    lines += [f"The URL was not written down, for its password. Put it in the variable {one}." for one in to_set]
    for line in lines:
        click.echo(printable(line))
    if obstacles:
        raise ConfigError("\n  ".join([f"Wrote {folder / 'lakehouse.yaml'}, but before a sync:", *obstacles]))
    click.echo(f"Wrote {folder / 'lakehouse.yaml'}. Run `lakehouse sync` there.")


def _landing(database: Database) -> Landing:
    from lakehouse.config import Config, Source
    from lakehouse.sources.files.listing import Landing

    # The format is not known yet. This one makes the listing set a sink's key files aside.
    source = Source.model_validate({"path": database.path, "format": "debezium"})
    return Landing(Config.model_validate({}), source, is_database=True)


def _print_risks(database: Database, described: Mapping[str, SourceTable]) -> None:
    from lakehouse.cli.output import printable
    from lakehouse.sources.files.discovery.risks import risks

    if found := risks(_landing(database), database, described):
        click.echo("These defaults of the source can lose data:")
    for line in found:
        click.echo(printable(f"  {line}"))


def _write_project(folder: Path, text: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "lakehouse.yaml").write_text(SCHEMA_LINE + text, encoding="utf-8")
    (folder / SCHEMA_FILE).write_text(_schema())


COMMANDS = [demo, init, register, schema]
