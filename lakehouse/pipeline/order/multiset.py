"""The rows of a table without a key: each distinct row, as often as it was inserted and not deleted.

An update counts only where it carries the whole old row, as a delete and an insert. Any other is appended.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from lakehouse.iceberg import casts, sql
from lakehouse.pipeline.order.log_order import FILE_ORDER, IS_SNAPSHOT, KAFKA_PARTITION, SINK_NAME
from lakehouse.pipeline.schema.log import Log

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


def identity(log: Log) -> str:
    """Return SQL for a text that is the same for equal rows, and for no others."""
    values = (f"{casts.comparable(sql.name(c), log.columns[c])} AS c{i}" for i, c in enumerate(log.table_columns))
    return f"sha2(to_json(struct({', '.join(values)}), {casts.JSON_OPTIONS}), 256)"


def rows_left(log: Log, rows: DataFrame) -> DataFrame:
    changes = rows.selectExpr("*", f"{identity(log)} AS _cdc_identity")
    if log.can.has_log_positions:
        changes = _since_truncate(_delivered_once(changes))
    alike = "PARTITION BY _cdc_identity"
    counted = changes.where("_cdc_op != 'T'").selectExpr(
        "*",
        f"count_if(_cdc_op = 'D') OVER ({alike}) AS _cdc_deletes",
        f"count_if(_cdc_op != 'D') OVER ({alike} ORDER BY {', '.join(FILE_ORDER)} ROWS UNBOUNDED PRECEDING) AS _cdc_copy",
    )
    return counted.where("_cdc_op != 'D' AND _cdc_copy > _cdc_deletes")


def _delivered_once(changes: DataFrame) -> DataFrame:
    """Drop what was delivered again. One statement can write equal rows at one position, but only side by side."""
    offset = f"try_cast(regexp_extract(_cdc_file, {sql.text(SINK_NAME)}, 2) AS bigint) + _cdc_line"
    record = f"coalesce(string({offset}), _cdc_file || _cdc_line)"
    change = "_cdc_identity, _cdc_op, _cdc_position, _cdc_committed_at"
    in_order = f"ORDER BY {', '.join(FILE_ORDER)}"
    partition = f"PARTITION BY {KAFKA_PARTITION} {in_order}"
    # A sink that writes a file again may also repeat its offsets in the next.
    changes = changes.selectExpr(
        "*", f"row_number() OVER (PARTITION BY {KAFKA_PARTITION}, {record}, {change} {in_order}) AS _cdc_written"
    ).where("_cdc_written = 1")
    changes = changes.selectExpr("*", f"NOT _cdc_position <=> lag(_cdc_position) OVER ({partition}) AS _cdc_starts")
    changes = changes.selectExpr("*", f"count_if(_cdc_starts) OVER ({partition} ROWS UNBOUNDED PRECEDING) AS _cdc_run")
    in_run = f"PARTITION BY {KAFKA_PARTITION}, _cdc_run, {change} {in_order}"
    changes = changes.selectExpr("*", f"row_number() OVER ({in_run}) AS _cdc_nth")
    delivery = f"row_number() OVER (PARTITION BY {KAFKA_PARTITION}, {change}, _cdc_nth {in_order})"
    return changes.selectExpr("*", f"{delivery} AS _cdc_delivery").where("_cdc_delivery = 1 OR _cdc_position IS NULL")


def _since_truncate(changes: DataFrame) -> DataFrame:
    """Keep what follows the last truncate: by offset within its Kafka partition, and by position in the others."""
    place = f"struct({', '.join(f'{term} AS t{index}' for index, term in enumerate(FILE_ORDER))})"
    truncates = changes.where("_cdc_op = 'T'").selectExpr(
        f"{KAFKA_PARTITION} AS _cdc_t_partition", f"{place} AS _cdc_t_place", "_cdc_position AS _cdc_t_position",
        "_cdc_committed_at AS _cdc_t_time",
    )  # fmt: skip
    is_earlier = (
        f"IF({KAFKA_PARTITION} = _cdc_t_partition AND (_cdc_t_partition != '' OR _cdc_position IS NULL), "
        f"{place} < _cdc_t_place, "
        f"_cdc_position < _cdc_t_position AND NOT coalesce(_cdc_committed_at > _cdc_t_time AND NOT {IS_SNAPSHOT}, false))"
    )
    return changes.join(truncates.hint("broadcast"), sql.column(changes, is_earlier), "anti")
