"""Files in, change rows out: listing, and one reader per format. To add a format, see `formats.py`."""
