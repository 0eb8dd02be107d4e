"""Which columns of its inputs each of a report's columns comes from."""

from collections.abc import Collection, Mapping

import sqlglot
from sqlglot import exp
from sqlglot.lineage import lineage

from lakehouse.config import Config, Report
from lakehouse.config.dialects import dialect
from lakehouse.config.query import Reference
from lakehouse.iceberg import sql

Lineage = Mapping[str, list[tuple[str, str]]]


def of_report(
    config: Config, report: Report, columns: Collection[str], known: Mapping[str, Collection[str]]
) -> Lineage:
    """Return the sources of these columns. `known` has the inputs' columns, as far as they are known."""
    stand_ins = {name: f"_input_{index}" for index, name in enumerate(report.inputs)}
    inputs = {stand_in: name for name, stand_in in stand_ins.items()}

    def stand_in(reference: Reference) -> str:
        alias = "" if reference.has_alias or reference.has_version else f" AS {sql.name(reference.parts[-1])}"
        return stand_ins[config.plain_name(reference.parts)] + alias

    schema = {stand_ins[name]: dict.fromkeys(known[name], "string") for name in report.inputs if known.get(name)}
    found: dict[str, list[tuple[str, str]]] = {}
    for column in columns:
        try:
            root = lineage(
                exp.column(column, quoted=True), report.query.with_tables(stand_in), schema, dialect=dialect("spark")
            )
        except sqlglot.errors.SqlglotError:  # Spark says what is wrong with it when the report is refreshed
            continue
        sources = set()
        for node in root.walk():
            if isinstance(node.expression, exp.Table) and (name := inputs.get(node.expression.name)):
                read = exp.to_column(node.name).name
                spelt = {one.lower(): one for one in known.get(name) or [read]}
                if read.lower() in spelt and read != "*":
                    sources.add((name, spelt[read.lower()]))
        found[column] = sorted(sources)
    return found
