"""The snapshots, and which of them are kept."""
