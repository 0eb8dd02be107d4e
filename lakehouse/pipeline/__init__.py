"""From landed files to tables and reports. `sync.py` has the order of the steps; start there.

Each package imports only from those below it:

    recovery, streaming   deliberate acts, and streams, on top of the sync's steps
    watching              which of a database's tables have work, without listing all its files
    sync, status          the steps, and how a table stands
    upkeep, derived       compaction and expiry; reports and history
    cuts                  one snapshot for each table of a database
    publishing            the merge with its retries and its audit
    checks                whether a table is sound
    merging               from the raw log to the table, in one commit
    intake                from files to the raw log
    order                 which change wins
    schema                the raw log's columns, and how they follow edits and files
"""
