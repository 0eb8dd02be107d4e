"""A database's URL as its source: we load its tables, and follow its log.

`live_source.py` is the `Source`. `capture.py` is one round's visit to the server, `batches.py` what each table's raw
log takes of it, and `server.py` what PostgreSQL and MySQL each provide.
"""
