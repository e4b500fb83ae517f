"""Files that are open for writing and changed after the snapshot.

Invariant: an old handle never destroys what can be read. Its owner remembers offsets, indexes and checksums of a file
that is no longer there, so it may go on only where that is known to be safe. Otherwise its writes fail.
"""
