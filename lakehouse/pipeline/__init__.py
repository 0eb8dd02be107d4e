"""From change rows to tables and reports.

A row's path: `ingest` (through `reading`) puts it in the raw log, `ordering` decides whether it wins, `merge` writes
the winner, and `reports` aggregates it. The other modules check, undo or tidy what these did.
"""
