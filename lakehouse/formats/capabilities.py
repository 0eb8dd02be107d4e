"""What each format can do. The pipeline asks this, and never for a format's name."""

from typing import NamedTuple


class Capabilities(NamedTuple):
    truncates: bool = False
    """A row can say that the table was emptied. Otherwise its files are removed, and written anew by a reload."""
    has_log_positions: bool = False
    """Changes carry their place in the source's log, and a snapshot's rows are marked among them."""
    leaves_columns_out: bool = False
    """An update may have a placeholder for a value that did not change."""
    fills_deletes: bool = False
    """A delete may have zeros or defaults in the columns that it does not know."""
    extends_files: bool = False
    """A file may be written again with more changes."""
    has_key_files: bool = False
    splits_moves: bool = False
    """A change of key comes as a delete and an insert, which share a position."""
    is_exact: bool = False
    """We take each change from the source once, in the order of its commits, and can read its rows again."""


LIVE = "live"
"""The format of a database that has only a `url`."""
FORMATS = {
    "dms": Capabilities(),
    "debezium": Capabilities(
        truncates=True,
        has_log_positions=True,
        leaves_columns_out=True,
        fills_deletes=True,
        extends_files=True,
        has_key_files=True,
        splits_moves=True,
    ),
    LIVE: Capabilities(truncates=True, leaves_columns_out=True, splits_moves=True, is_exact=True),
}
