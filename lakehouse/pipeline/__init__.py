"""From change rows to tables and reports.

A row's path: `intake` puts it in the raw log, `merging` decides whether it wins and writes the winner, and `reports`
aggregates it. `checks`, `recovery` and `upkeep` prove, undo and tidy what these did.
"""
