"""Pauses the other threads for a fork, and revives them in the copy."""
