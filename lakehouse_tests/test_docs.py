import re
from pathlib import Path

import pytest
import yaml

import lakehouse
from lakehouse.cli import lakehouse as cli
from lakehouse.config import catalog, database, project, report, runner, share, source, table
from lakehouse.config.base import Section

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = [block for page in PAGES for block in re.findall(r"(?s)```yaml\n(.*?)```", page.read_text())]


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_each_yaml_example_loads(example, tmp_path):
    if example.startswith("# defs.yaml"):
        document = yaml.safe_load(example)
        assert getattr(lakehouse, document["type"].removeprefix("lakehouse."))(**document["attributes"])
    else:
        (tmp_path / "lakehouse.yaml").write_text(example)
        assert lakehouse.load_config(tmp_path).model_fields_set


def test_the_production_dagster_yaml_is_valid():
    from dagster._core.instance.config import dagster_instance_config

    assert dagster_instance_config(str(ROOT / "deploy"))[0]["concurrency"]["pools"]["default_limit"] == 1


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert links and [link for page, link in links if not (page.parent / link).exists()] == []


def test_source_paths_exist():
    paths = {path for page in PAGES for path in re.findall(r"`(?:lakehouse/)?(\w+/[\w/]+\.py)`", page.read_text())}
    assert paths and [path for path in paths if not (ROOT / "lakehouse" / path).exists()] == []


def test_every_setting_command_and_public_name_is_documented():
    def missing(page, names):
        words = set(re.findall(r"[\w-]+", (ROOT / "docs" / page).read_text()))
        return sorted(set(names) - words)

    models = [
        found
        for module in (catalog, database, project, report, runner, share, source, table)
        for found in vars(module).values()
        if isinstance(found, type)
    ]
    settings = [
        field.alias or name
        for model in models
        if issubclass(model, Section)
        for name, field in model.model_fields.items()
    ]
    assert missing("configuration.md", settings) == missing("commands.md", cli.commands) == []
    assert missing("python.md", lakehouse.__all__) == []
