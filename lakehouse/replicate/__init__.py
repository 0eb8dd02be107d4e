"""From a source's changes to tables that equal it. Each of these uses only those below it.

- `upgrade.py`: earlier storage formats.
- `apply/`: from the raw log to the table, in one commit.
- `invariants/`: what shows that a table is out of step with its source.
- `checks/`: whether a table is sound.
- `ingest/`: writing the raw log. `plan.py`: which of its batches are due. `cuts.py`: a database at one moment.
- `order/`: which change wins.
- `schema/`: creating and altering the Iceberg tables.
- `logs.py`: reading the raw log.
- `state/`: what is remembered between syncs.
- `expressions.py`: what both Spark and Arrow work out from a change.
"""
