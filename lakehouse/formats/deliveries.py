"""A delivery is the changes that a source hands over as one: a file, a run of Kafka's offsets, or a micro-batch.

The source says where each stands among the others, and the raw log keeps that in columns beside every change. So the
order of changes needs nothing from a delivery's name, which is only its identity and a label for people.
"""

import re
from datetime import datetime
from typing import Any, Literal, NamedTuple

from lakehouse.columns.log_columns import DELIVERY_FIELDS

OFFSET_DIGITS = 31


class Delivery(NamedTuple):
    """Where one delivery stands. Its own changes go by their `_cdc_line`."""

    order: str = ""
    """Sorts a table's deliveries, or those of one stream. For a stream's, it is `offset_order`."""
    stream: str = ""
    """The sequence whose offsets order it, such as a Kafka partition. Empty if it has none."""
    offset: int | None = None
    """That of its first record in the stream."""
    last_offset: int | None = None
    """That of its last, from a source that knows by offsets what it has given."""
    epoch: str = ""
    """Sorts the lives of a stream whose offsets may have started again, as a sink's dated folders do."""
    series: str = ""
    """The same for all that one writer has numbered, so that their order was meant."""
    kind: Literal["command", "mend", "statement", "tombstone"] | None = None
    """None for the table's own events. A mend has rows that were read from the source again. Tombstones have this
    kind only where they were taken out of their stream."""
    written_at: datetime | None = None
    """When the source wrote it, if it says, in UTC."""
    is_late: bool | None = None
    """Whether the log already had a later delivery of its stream, as `Ledger.with_lateness` tells."""

    @property
    def columns(self) -> dict[str, Any]:
        return dict(zip(DELIVERY_FIELDS, self, strict=True))


def offset_order(stream: str, offset: int) -> str:
    """Return the `order` of the delivery that starts at this offset."""
    return f"{stream}+{offset:0{OFFSET_DIGITS}}"


def series_of(name: str) -> str:
    """Return the `series` of what has this name but for its numbers."""
    return re.sub(r"\d+", "0", name)
