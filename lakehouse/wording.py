"""Phrases that messages share."""


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """Return "1 row", or "1,200 rows"."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
