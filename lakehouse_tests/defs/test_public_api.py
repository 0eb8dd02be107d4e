"""The product uses no private name of Dagster or PySpark, so that their next release does not break it."""

import ast
import inspect
import re
from pathlib import Path

import dagster as dg
from dagster._annotations import is_public

import lakehouse

SOURCES = [path for path in Path(lakehouse.__file__).parent.rglob("*") if path.suffix in (".py", ".yaml")]
PRIVATE_PATH = re.compile(r"\b(?:dagster\w*|dg|pyspark)(?:\.\w+)*\._(?!_)\w+")
CONTEXTS = (dg.OpExecutionContext, dg.AssetExecutionContext, dg.SensorEvaluationContext, dg.InitResourceContext)
CONTEXTS += (dg.ScheduleEvaluationContext,)


def nodes(paths):
    return ((path, node) for path in paths if path.suffix == ".py" for node in ast.walk(ast.parse(path.read_text())))


def test_no_private_module_or_name_is_imported_or_named():
    named = [(path.name, found) for path in SOURCES for found in PRIVATE_PATH.findall(path.read_text())]
    imported = [
        (path.name, f"{node.module}.{alias.name}")
        for path, node in nodes(SOURCES)
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
    ]
    assert named + [one for one in imported if PRIVATE_PATH.match(one[1])] == []


def test_only_the_public_members_of_dagster_s_instance_and_contexts_are_used():
    def is_offered(member, kinds):
        return any(is_public(inspect.getattr_static(kind, member)) for kind in kinds if hasattr(kind, member))

    used = {"instance": set(), "context": set()}
    for _, node in nodes(path for path in SOURCES if "import dagster" in path.read_text()):
        if isinstance(node, ast.Attribute):
            owner = re.split(r"[._]", ast.unparse(node.value))[-1]
            used.get(owner, set()).add(node.attr)
    assert "delete_run" in used["instance"] and "selected_asset_keys" in used["context"]
    assert [name for name in used["instance"] if not is_offered(name, [dg.DagsterInstance])] == []
    documented = {"path"}  # of a component's context
    assert [name for name in used["context"] - documented if not is_offered(name, CONTEXTS)] == []
