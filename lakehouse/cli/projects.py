"""Commands that make a project: demo, init and schema."""

import json
import shutil
from pathlib import Path

import click

from lakehouse import examples
from lakehouse.errors import ConfigError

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
    _write_project(folder, examples.CONFIG.read_text())
    (folder / DEMO_MARK).parent.mkdir(exist_ok=True)
    (folder / DEMO_MARK).touch()
    story.tell(folder)


@click.command()
@click.argument("folder", metavar="[DIR]", type=folder_type, default=".")
@click.option("--from", "source", metavar="PATH", help="A DMS folder or s3:// prefix to infer the tables from.")
def init(folder: Path, source: str | None) -> None:
    """Write a project: the examples, or the tables found under PATH.

    Example: lakehouse init shop --from s3://bucket/dms
    """
    from lakehouse.cli.draft import draft
    from lakehouse.config import Config
    from lakehouse.examples import products, reviews
    from lakehouse.sources.discovery.tables import discover

    file = folder / "lakehouse.yaml"
    if file.exists() and (source or not _is_example(file)):
        raise ConfigError(f"{file} exists. Move it away, or name another folder.")
    if source:
        tables = discover(Config.model_validate({}), source)
        if not tables:
            raise ConfigError(f"No change files were found under {source}. Give the folder that DMS writes to.")
        _write_project(folder, draft(tables, folder))
        for table in tables:
            click.echo(f"{table.name}: {len(table.guess.columns)} columns, key ({', '.join(table.guess.key)})")
        click.echo(f"Wrote {file}. Check each GUESS in it, the keys above all, then run `lakehouse sync` there.")
    else:
        if not file.exists():
            _write_project(folder, examples.CONFIG.read_text())
        examples.land(folder, "products", products.FULL_LOAD)
        examples.land(folder, "reviews", reviews.full_load())
        click.echo(f"Wrote {file}, with example files. Run `lakehouse sync` or `lakehouse dev` there.")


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


def _write_project(folder: Path, text: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "lakehouse.yaml").write_text(SCHEMA_LINE + text, encoding="utf-8")
    (folder / SCHEMA_FILE).write_text(_schema())


COMMANDS = [demo, init, schema]
