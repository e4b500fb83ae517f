"""Writes a script that needs neither the notebook nor Safe Torch. Start with `script.py`."""
