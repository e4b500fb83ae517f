"""Copies of this process that keep its threads. It needs no kernel.

fork.py       pauses the other threads and forks, for a snapshot; `reviving.py` starts them again in its copy
child.py      a child that runs at once, with the native pools and no other Python thread
bare.py       a copy with one thread, made without waiting for anything
"""
