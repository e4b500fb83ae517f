"""Runs a function in a guarded child: for `isolated`, and for experiments. It needs no kernel."""
