"""Moves a namespace into a fresh process. Start at `sending.dump` and `receiving.load`."""
