"""From a failed process to its Incident. It needs no kernel.

In the process:  `faults` parks a thread that fails, and `requests` lets an examiner have the process copied.
In its copy:     `in_the_copy` frees the `locks`, and `describer` tells of the `scopes`, `inputs` and `contents`.
In the examiner: `examination` has the steps, which are `copying` and `unwinding`. `guarded` takes them for a child.
"""
