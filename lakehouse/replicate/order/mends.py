"""A mend's place among the changes of files. It beats those that came before it, and loses to those that follow.

Its `_cdc_offset` is a time on the source's clock, in microseconds. A change that is logged after the mend still came
before it if it was made before that time, or precedes a change that did.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from lakehouse.iceberg import sql
from lakehouse.iceberg.scan import FileStatistics
from lakehouse.model import Batches
from lakehouse.replicate.logs import Log, may_have_mends

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

IS_MEND = "(_cdc_kind <=> 'mend')"
ORDER = ("_cdc_era", IS_MEND)
"""It comes before the order that the files give."""
CLOCK = ("_cdc_committed_at", "_cdc_written_at", "_cdc_ingested_at")
MADE_AT = f"timestampdiff(MICROSECOND, TIMESTAMP_NTZ '1970-01-01', coalesce({', '.join(CLOCK)}))"
"""When a change was made, at the latest."""


def with_eras(changes: DataFrame, one_key: str, backwards: str) -> DataFrame:
    """Return the changes with `_cdc_era`: their batch, or that of the first mend which they precede.

    `backwards` is the window of one key's changes in the order of their files, from the last.
    """
    mends = f"collect_list(IF({IS_MEND}, struct(_cdc_batch, _cdc_offset), NULL)) OVER ({one_key})"
    beating = f"filter(_cdc_mends, mend -> {MADE_AT} < mend._cdc_offset)"
    own = f"least(_cdc_batch, array_min(transform({beating}, mend -> mend._cdc_batch)))"
    changes = changes.selectExpr("*", f"{mends} AS _cdc_mends").selectExpr(
        "* EXCEPT (_cdc_mends)", f"IF({IS_MEND}, NULL, {own}) AS _cdc_own_era"
    )
    era = f"IF({IS_MEND}, _cdc_batch, min(_cdc_own_era) OVER ({backwards} ROWS UNBOUNDED PRECEDING))"
    return changes.selectExpr("*", f"{era} AS _cdc_era").drop("_cdc_own_era")


def counted_once(changes: DataFrame) -> DataFrame:
    """Without a key, drop each mend's row that only anticipated an equal change, whose file had yet to land."""
    alike = "PARTITION BY _cdc_identity, _cdc_op = 'D'"
    mends = changes.where(IS_MEND).selectExpr(
        "*", f"row_number() OVER ({alike}, _cdc_batch ORDER BY _cdc_line) AS _cdc_nth_mend"
    )
    others = changes.where(f"NOT {IS_MEND}")
    late = others.selectExpr(
        "_cdc_identity AS _cdc_late_row", "_cdc_op = 'D' AS _cdc_deletes", "_cdc_batch AS _cdc_late_batch",
        f"{MADE_AT} AS _cdc_made_at",
    )  # fmt: skip
    each = ["_cdc_identity", "_cdc_op", "_cdc_batch"]
    is_anticipated = (
        "_cdc_identity = _cdc_late_row AND (_cdc_op = 'D') = _cdc_deletes "
        "AND _cdc_late_batch > _cdc_batch AND _cdc_made_at <= _cdc_offset"
    )
    met = mends.select(*each, "_cdc_offset").distinct().join(late, sql.column(changes, is_anticipated))
    counts = met.groupBy(*each).agg(sql.column(changes, "count(*) AS _cdc_anticipated"))
    kept = mends.join(counts, each, "left").where("_cdc_nth_mend > coalesce(_cdc_anticipated, 0)")
    return others.unionByName(kept.drop("_cdc_nth_mend", "_cdc_anticipated"))


def may_meet(log: Log, earlier: Batches, new: Batches) -> bool:
    """Whether the new batches may have a mend, or a change that was made before an earlier one. It needs no Spark."""
    if log.limited_to(new).may_have_mends:
        return True
    if not log.limited_to(earlier).may_have_mends:
        return False
    times = [file.bounds("_cdc_offset") for file in log.files_of(earlier) if may_have_mends(file)]
    made = [_earliest(file) for file in log.files_of(new)]
    return any(not bounds or bounds[1] >= min(made, default=math.inf) for bounds in times)


def _earliest(file: FileStatistics) -> float:
    """Return a bound below `MADE_AT`."""
    earliest = math.inf
    for column in CLOCK:
        if file.may_have_values(column):
            earliest = min(earliest, (file.bounds(column) or (0,))[0])
        if not file.may_have_nulls(column):
            break
    return earliest
