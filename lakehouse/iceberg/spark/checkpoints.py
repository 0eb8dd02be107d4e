"""Keep a checkpoint in the Spark Connect session that made it.

PySpark ties it to the first session that the thread opened, in which the server does not know it. Mending that sets
private attributes, so it is done only for the versions of PySpark that it was checked against.
"""

from functools import cache, wraps
from typing import Any

from lakehouse.iceberg.spark.finalizers import CHECKED_VERSIONS


@cache
def keep_in_their_sessions() -> None:
    import pyspark
    from pyspark.sql.connect.dataframe import DataFrame

    if not pyspark.__version__.startswith(CHECKED_VERSIONS):
        return
    original = DataFrame.localCheckpoint

    @wraps(original)
    def local_checkpoint(rows: Any, *arguments: Any, **options: Any) -> Any:
        kept: Any = original(rows, *arguments, **options)
        kept._session = kept._plan._spark_session = rows.sparkSession
        return kept

    DataFrame.localCheckpoint = local_checkpoint  # type: ignore[assignment]
