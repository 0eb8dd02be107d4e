"""Which changes of a column's type may have rewritten its rows, however the events fall into files."""

import pytest

from lakehouse.model import Definition
from lakehouse.model.evidence import Evidence
from lakehouse.model.evolution import evolve_schema
from lakehouse.replicate.schema.shapes import evidence_in
from lakehouse_tests.support.debezium import decimal, event, unscaled
from lakehouse_tests.support.project import NOTES, Project
from lakehouse_tests.support.reading import read, shape_of

ENUM = {"type": "string", "name": "io.debezium.data.Enum"}
COLUMNS = {
    "decimal(12,4)": (unscaled(1), {"W": decimal(12, 4), "n": decimal(10, 2)}),
    "string": ("s", {"W": ENUM | {"parameters": {"allowed": "s,l"}}, "n": ENUM | {"parameters": {"allowed": "s"}}}),
}


@pytest.mark.parametrize("kind", COLUMNS)
@pytest.mark.parametrize(
    ("known", "files", "is_rewritten"),
    [
        ("W1", ["n2", "W3"], True),
        ("W1", ["W2", "n3", "W4"], True),
        ("W1", ["n2 W3"], True),
        ("W1", ["W2 n3 W4"], True),
        ("n1", ["W2 n3 W4"], True),
        ("n1", ["W2", "n3", "W4"], True),
        ("n1", ["n2 W5", "n3", "n4 W6"], False),  # partitions
        ("n1 W5", ["n3", "n4 W6"], False),  # late ones
        ("n3", ["n2 W5"], False),  # from here on, events come again
        ("n1", ["n2 W3", "W4 n2", "W3 W4 W5"], False),
    ],
)
def test_only_a_narrowing_counts_even_if_it_was_undone(tmp_path, kind, known, files, is_rewritten):
    """Each event is its type, wide or narrow, and its place in the source's log."""
    table, (value, types) = Project(tmp_path, NOTES).table, COLUMNS[kind]
    shape = shape_of({"id": "int", "note": kind}, format="debezium")

    def change(width, at):
        fields = {"id": {"type": "int32"}, "note": types[width]}
        return event("c", {"id": 1, "note": value}, fields, lsn=int(at), ts_ms=1718193600000 + int(at))

    def after(definition, texts):
        contents = ("".join(change(*one) for one in text.split()) for text in texts)
        reports = [read(content, shape, f"{number}.json").report for number, content in enumerate(contents)]
        return evolve_schema(definition, Evidence(table, has_log_positions=True, files=evidence_in(shape, reports)))

    definition, _ = after(Definition(), [known])
    assert {one.column for one in after(definition, files)[1]} == ({"note"} if is_rewritten else set())
