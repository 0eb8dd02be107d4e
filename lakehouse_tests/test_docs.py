"""The manual against the code, without a JVM. system/test_guides.py runs the guides."""

import re
import shlex
import shutil
from pathlib import Path
from typing import get_args, get_origin

import click
import dagster as dg
import pytest
import yaml

import lakehouse
from lakehouse.cli import lakehouse as cli
from lakehouse.columns.log_columns import LOG_COLUMNS
from lakehouse.config import Config, Database, Report, Source, Table
from lakehouse.config.base import Section
from lakehouse.config.services import Share
from lakehouse.examples import CONFIG
from lakehouse.model import Commit, StoreState, TableState
from lakehouse.model.finding import CHECKS
from lakehouse_tests.support.manual import GUIDES, examples

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
ARCHITECTURE = ROOT / "docs/architecture.md"
BLOCK, CODE = re.compile(r"(?s)```(\w*)\n(.*?)```"), re.compile(r"`([^`]+)`")
EXAMPLES = [text for page in PAGES if page.name not in GUIDES for text in examples(page, "yaml")]
ORDERS = {
    "source": {"path": "landing"},
    "key": ["id"],
    "columns": {"id": "int", "customer_id": "int", "sent_to": "string"},
}
SETTINGS = {
    "top-level": Config,
    "a-database": Database,
    "a-table": Table,
    "a-tables-source": Source,
    "a-report": Report,
    "a-share": Share,
}


def prose(page):
    return BLOCK.sub("", page.read_text())


def sections(page):
    """The text under each heading, by the anchor that GitHub gives it."""
    _, *parts = re.split(r"(?m)^#+ (.*)\n", prose(page))
    anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in parts[::2]]
    return dict(zip(anchors, parts[1::2], strict=True))


def rows(page, anchor):
    """Each name that is code in the first cell of a table's row, with the rest of that row."""
    found = re.findall(r"(?m)^\| (.*?) \|(.*)", sections(ROOT / "docs" / page)[anchor])
    return [(name, rest) for first, rest in found for name in CODE.findall(first)]


def settings_of(model):
    """The dotted names of its settings, short of those that have a section of the page to themselves."""
    for name, field in model.model_fields.items():
        kinds = [] if get_origin(field.annotation) is dict else [field.annotation, *get_args(field.annotation)]
        inner = [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Section)]
        if inner and inner[0] not in SETTINGS.values():
            yield from (f"{name}.{setting}" for setting in settings_of(inner[0]))
        else:
            yield field.alias or name


def commands_of(group):
    for name, command in group.commands.items():
        if isinstance(command, click.Group):
            yield from ((f"{name} {inner}", found) for inner, found in commands_of(command))
        else:
            yield name, command


def parse(words, command=cli):
    """Raise what the command would for bad usage, and run nothing."""
    if not isinstance(command, click.Group):
        command.make_context(command.name, words)
    elif words:
        context = click.Context(command)
        _, rest, _ = command.make_parser(context).parse_args(words)
        if rest:
            _, inner, arguments = command.resolve_command(context, rest)
            parse(arguments, inner)


def fault_of(line, is_whole):
    """A mention in a sentence may stop short, and may have placeholders in capitals."""
    try:
        parse(shlex.split(line, comments=True))
    except click.UsageError as error:
        stops_short = isinstance(error, click.MissingParameter | click.BadOptionUsage)
        has_placeholder = isinstance(error, click.BadParameter) and re.match(r"'[A-Z]+'", error.message)
        if is_whole or not (stops_short or has_placeholder):
            return error.format_message()
    return None


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_each_yaml_example_loads(example, tmp_path):
    document, file = yaml.safe_load(example), tmp_path / "lakehouse.yaml"
    if example.startswith("# defs.yaml"):
        assert getattr(lakehouse, document["type"].removeprefix("lakehouse."))(**document["attributes"])
    elif "ops" in document:  # for Dagster's Launchpad
        jobs = lakehouse.build_definitions(shutil.copy(CONFIG, file)).resolve_all_job_defs()
        (job,) = [job for job in jobs if set(job.graph.node_names()) == set(document["ops"])]
        assert dg.validate_run_config(job, document)
    elif document.keys() <= Table.model_fields.keys():  # a part of a table's settings
        assert Table.model_validate(ORDERS | document)
    else:
        file.write_text(example)
        assert lakehouse.load_config(tmp_path).model_fields_set


def test_the_production_dagster_yaml_is_valid():
    from dagster._core.instance.config import dagster_instance_config

    assert dagster_instance_config(str(ROOT / "deploy"))[0]["concurrency"]["pools"]["default_limit"] == 1


def test_links_lead_to_a_file_and_its_heading():
    def is_broken(page, path, anchor):
        target = page.parent / path if path else page
        return not target.exists() or (anchor and anchor not in sections(target))

    pages = [*PAGES, ROOT / "CHANGELOG.md"]
    links = [(page, *link) for page in pages for link in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page))]
    assert links and [(link[0].name, *link[1:]) for link in links if is_broken(*link)] == []


def test_the_pages_that_the_code_names_exist():
    files = [*ROOT.glob("lakehouse*/**/*.py"), *ROOT.glob("benchmarks/*.py"), *ROOT.glob("deploy/*.yaml"), CONFIG]
    named = {name for file in files for name in re.findall(r"docs/([\w-]+\.md)", file.read_text())}
    assert named and named - {page.name for page in PAGES} == set()


def test_the_readme_lists_every_page():
    listed = re.findall(r"(?m)^\| \[.*?\]\(docs/(.*?)\)", PAGES[0].read_text())
    assert sorted(listed) == [page.name for page in PAGES[1:]]


def test_source_paths_exist():
    paths = {path for page in PAGES for path in re.findall(r"`(?:lakehouse/)?(\w+/[\w/]+\.py)`", page.read_text())}
    assert paths and [path for path in paths if not (ROOT / "lakehouse" / path).exists()] == []


def test_the_layout_has_each_package():
    (layout,) = [text for _, text in BLOCK.findall(ARCHITECTURE.read_text())]
    packages = {path.parent.name for path in ROOT.glob("lakehouse/*/__init__.py")}
    assert set(re.findall(r"(?m)^  (\w+)/", layout)) == packages - {"examples"}


@pytest.mark.parametrize("anchor", ["one-change-from-file-to-report", "the-two-writers", "where-new-things-go"])
def test_the_architecture_names_only_what_exists(anchor):
    source = "\n".join(path.read_text() for path in ROOT.glob("lakehouse/**/*.py"))
    defined = {*re.findall(r"(?m)^ *(?:def |class )(\w+)", source), *re.findall(r"(?m)^([A-Z_]+)\b", source)}
    others = {*Table.model_fields, "write.lakehouse.writer", "pyiceberg.expressions", "localCheckpoint"}
    codes = set(CODE.findall(sections(ARCHITECTURE)[anchor])) - others
    names = {part for code in codes if re.fullmatch(r"[\w.]+", code) for part in code.split(".")}
    folders = [code for code in codes if code.endswith("/")]
    assert names and names - defined == set()
    assert [folder for folder in folders if not (ROOT / "lakehouse" / folder / "__init__.py").exists()] == []


def test_make_targets_exist():
    named = {target for page in PAGES for target in re.findall(r"(?m)(?:^|`)make ([\w-]+)", page.read_text())}
    assert named and named - set(re.findall(r"(?m)^([\w-]+):", (ROOT / "Makefile").read_text())) == set()


@pytest.mark.parametrize("anchor", SETTINGS)
def test_each_setting_has_its_row_and_each_row_its_setting(anchor):
    settings, listed = set(settings_of(SETTINGS[anchor])), rows("configuration.md", anchor)
    names = {name for name, _ in listed}
    within_rows = {f"{name}.{inner}" for name, rest in listed for inner in CODE.findall(rest)}
    assert settings - names - within_rows == set()
    assert names - settings - {setting.rpartition(".")[0] for setting in settings} == set()


def test_each_command_has_its_row_with_all_its_flags_and_no_other():
    documented, actual = {}, {}
    for usage, _ in rows("commands.md", "the-commands"):
        name = re.match(r"share \w+|[\w-]+", usage)[0]
        documented.setdefault(name, set()).update(re.findall(r"--[\w-]+", usage))
    for name, command in commands_of(cli):
        options = [parameter for parameter in command.params if isinstance(parameter, click.Option)]
        actual[name] = {(option.secondary_opts or option.opts)[0] for option in options}
    assert documented == actual


def test_each_check_has_its_row_with_its_severity():
    documented = {name: rest.split("|")[0].strip().lower() for name, rest in rows("operations.md", "checks")}
    assert documented == {name: check.severity for name, check in CHECKS.items()}


def test_each_public_name_has_its_row():
    assert sorted(name.partition("(")[0] for name, _ in rows("python.md", "python")) == sorted(lakehouse.__all__)


def test_each_column_of_the_raw_log_has_its_row():
    assert {name for name, _ in rows("storage.md", "the-raw-log") if "<" not in name} == set(LOG_COLUMNS)


def test_each_stored_key_has_its_row():
    stored = {name.replace("_", "-") for record in (Commit, TableState, StoreState) for name in record.model_fields}
    assert {name for name, _ in rows("storage.md", "recorded-state")} == stored


def test_every_command_line_parses(monkeypatch):
    monkeypatch.setattr(click.Path, "convert", lambda _type, value, *_: value)  # the examples' files are not here
    lines = []
    for page in PAGES:
        scripts = [text for language, text in BLOCK.findall(page.read_text()) if language in ("sh", "console")]
        whole = re.findall(r"(?m)^(?:\$ )?lakehouse (.*?)(?: [|>&].*)?$", "".join(scripts).replace("\\\n", ""))
        lines += [(page.name, line, True) for line in whole]
        for code in CODE.findall(prose(page)):
            first, _, rest = code.partition(" ")
            is_synopsis = re.search(r"[\[|…]", code)
            if not is_synopsis and (first == "lakehouse" or (first in cli.commands and "--" in rest)):
                lines.append((page.name, code.removeprefix("lakehouse"), False))
    for name, command in commands_of(cli):
        lines += [(f"{name} --help", line, True) for line in re.findall(r"Example: lakehouse ([^>\n]*)", command.help)]
    assert {is_whole for *_, is_whole in lines} == {True, False}
    assert [(page, line, fault) for page, line, is_whole in lines if (fault := fault_of(line, is_whole))] == []


@pytest.mark.parametrize("line", ["synk", "sync --all", "status --format xml", "audit accept t", "share plan now"])
def test_a_wrong_command_line_is_noticed_even_in_a_sentence(line):
    assert fault_of(line, is_whole=False)
