"""From a failed process to its Incident. It needs no kernel."""
