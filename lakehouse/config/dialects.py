"""sqlglot's dialects. Hand sqlglot one of these, and never a dialect's name."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sqlglot import Dialect

_loading = threading.Lock()


def dialect(name: str) -> Dialect:
    """sqlglot lists a dialect before it has built it. A second thread would silently get the rules of its parent."""
    import sqlglot  # slow to import

    with _loading:
        return sqlglot.Dialect.get_or_raise(name)
