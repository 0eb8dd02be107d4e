"""The rows that one commit removed and added, as the writer had them in hand."""

from typing import NamedTuple

import pyarrow as pa


class Delta(NamedTuple):
    before: int | None
    """The snapshot that the commit was made on."""
    after: int
    removed: pa.Table
    """The old row of each key that was updated or deleted, in those of the table's columns that were asked for."""
    added: pa.Table
    """The new row of each key that was inserted or updated, in the same columns."""
    changes: pa.Table | None = None
    """For a table with history: every change of the commit, with its op, its file, and what `versions.with_validity`
    gives it. None unless each follows all that the table had before."""
