"""Finds what cures a failure by running it again, one change at a time. Start with `inquiry.py` and `table.py`."""
