"""One entry of `partition_by`."""

import re
from typing import NamedTuple


class Partition(NamedTuple):
    column: str
    transform: str = "identity"
    width: int | None = None


def parse_partition(spelling: str) -> Partition:
    if sized := re.fullmatch(r"(?i)\s*(bucket|truncate)\(\s*([1-9]\d*)\s*,\s*(.+?)\s*\)\s*", spelling):
        return Partition(sized[3], sized[1].lower(), int(sized[2]))
    if timed := re.fullmatch(r"(?i)\s*(year|month|day|hour)s?\(\s*(.+?)\s*\)\s*", spelling):
        return Partition(timed[2], timed[1].lower())
    return Partition(spelling)
