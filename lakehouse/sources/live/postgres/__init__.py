"""PostgreSQL as a live source: a publication and a slot for its log, and COPY for its rows."""
