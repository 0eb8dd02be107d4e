"""Fields to change rows: typed values, an op, and the fault of any row that cannot be taken."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lakehouse.config.types import family, spark_type, widens
from lakehouse.iceberg import sql
from lakehouse.sources import spellings, values
from lakehouse.sources.layout import OPS, Field, Fields, Shape

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

SHOWN_CHARACTERS = 80
MOMENTS = ("timestamp", "timestamptz")


def typed(fields: Fields, shape: Shape, careful: bool) -> DataFrame:
    """The records' `_cdc_` columns, and every column of the shape in its own type."""
    table = shape.table
    present = [
        (index, name, kind) for index, (name, kind) in enumerate(shape.columns.items()) if name in fields.columns
    ]
    spelt = [(index, name, kind) for index, name, kind in present if not _needs_no_parsing(fields.columns[name], kind)]
    ops = OPS | ({"T": "T"} if table.source.format == "debezium" else {})
    rows = fields.records.selectExpr(
        *(column for column in fields.records.columns if column.startswith("_cdc_")),
        "_line AS _cdc_line",
        "_raw AS _cdc_raw",
        f"CAST({fields.position} AS string) AS _cdc_position",
        f"CAST({fields.committed_at} AS timestamp_ntz) AS _cdc_committed_at",
        f"CAST({fields.unchanged} AS string) AS _cdc_unchanged",
        f"coalesce(_fault, {fields.fault}) AS _fault",
        f"{fields.op} AS _op",
        *(f"{_as_given(fields.columns[name], kind)} AS _given{index}" for index, name, kind in present),
    )

    texts = {index: f"_given{index}" for index, _, _ in spelt}
    rewrites = {
        index: spellings.steps(kind, table.source, fields.point_is_ambiguous)
        for index, name, kind in spelt
        if careful and fields.columns[name].type in ("string", *MOMENTS)
    }
    for stage in range(max(map(len, rewrites.values()), default=0)):
        due = {index: steps[stage] for index, steps in rewrites.items() if stage < len(steps)}
        rows = rows.selectExpr("*", *(f"{step(texts[index])} AS _text{index}_{stage}" for index, step in due.items()))
        texts |= {index: f"_text{index}_{stage}" for index in due}

    word = "upper(trim(_op))" if careful else "_op"
    spelt_op = " ".join(f"WHEN '{spelling}' THEN '{op}'" for spelling, op in ops.items() if careful or spelling == op)
    rows = rows.selectExpr(
        "*",
        f"IF(_op IS NULL AND _cdc_load, 'I', CASE {word} {spelt_op} END) AS _cdc_op",
        *(
            f"{values.parse(texts[index], kind, careful) if index in texts else f'_given{index}'} AS _value{index}"
            if name in fields.columns
            else f"CAST(NULL AS {spark_type(kind)}) AS _value{index}"
            for index, (name, kind) in enumerate(shape.columns.items())
        ),
    )

    faults = ["_fault", f"IF(_cdc_op IS NULL, 'the op ' || {_shown('_op')} || ' is not I, U or D. Correct it', NULL)"]
    for index, name, kind in spelt:
        if kind != "string":
            cure = sql.text(f"does not fit {kind} exactly. Correct the value, or the column's type")
            if careful:
                unclear = spellings.ambiguity(f"_given{index}", kind, table.source, fields.point_is_ambiguous)
                cure = f"coalesce({unclear}, {cure})"
            reason = f"{sql.text(name + ': ')} || {_shown(f'_given{index}')} || ' ' || {cure}"
            faults.append(f"IF({texts[index]} IS NOT NULL AND _value{index} IS NULL, {reason}, NULL)")
    places = {name: index for index, name in enumerate(shape.columns)}
    for name in table.key:
        reason = sql.text(f"the key column {name} is empty. Fill it in, or have the source log its keys")
        faults.append(f"IF(_value{places[name]} IS NULL AND _cdc_op != 'T', {reason}, NULL)")
    return rows.selectExpr(
        *(column for column in rows.columns if column.startswith("_cdc_")),
        f"coalesce({', '.join(faults)}) AS _cdc_fault",
        *(f"_value{index} AS {sql.name(name)}" for name, index in places.items()),
    )


def _needs_no_parsing(field: Field, kind: str) -> bool:
    if field.type == "string":
        return False
    return field.type == kind or widens(field.type, kind) or (field.type in MOMENTS and kind in MOMENTS)


def _as_given(field: Field, kind: str) -> str:
    """A value of another type goes through its text, so that the same rules refuse what does not fit."""
    if _needs_no_parsing(field, kind):
        return f"CAST({field.sql} AS {spark_type(kind)})"
    if field.type == "binary":
        hexed = f"hex({field.sql})"
        return hexed if family(kind) == "fixed" else f"coalesce(try_validate_utf8(string({field.sql})), {hexed})"
    return f"CAST({field.sql} AS string)"


def _shown(value: str) -> str:
    return f"'\"' || left(coalesce({value}, ''), {SHOWN_CHARACTERS}) || '\"'"
