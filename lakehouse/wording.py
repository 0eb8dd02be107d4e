"""Phrases that messages share."""

import math
from collections.abc import Mapping, Sequence


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """Return "1 row", or "12 rows"."""
    return f"{count} {noun if count == 1 else plural or noun + 's'}"


def duration(seconds: float) -> str:
    """Return "40 s", "12 min" or "2.5 h"."""
    if seconds < 100:
        return f"{math.ceil(seconds)} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def tallied(counts: Mapping[str, int]) -> str:
    """Return "1 extra, 2 missing"."""
    return ", ".join(f"{count} {what}" for what, count in counts.items())


def about(subject: str, text: str) -> str:
    """Return "subject: text", or the text if it starts with the subject already."""
    return text if text.startswith(subject) else f"{subject}: {text}"


def some_of(names: Sequence[str], shown: int = 5) -> str:
    """Return "a, b, c and 12 more"."""
    listed = ", ".join(names[:shown]) or "no file"
    return f"{listed} and {len(names) - shown:,} more" if len(names) > shown else listed
