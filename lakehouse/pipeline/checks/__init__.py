"""Whether a table is sound. A check returns a `Finding`, and is named in `defs/checks.py`."""
