"""A database with both `path` and `url`: its files bring the changes, and its server mends what they leave out.

`source.py` is the `Source`. `visit.py` compares the catalog with what a sync last saw, and `reader.py` reads a table
again. `replicate/order/mends.py` has a mend's place among the files' changes.
"""
