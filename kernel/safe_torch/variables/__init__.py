"""Writes variables to a stream and reads them back, one way, so that a socket and a file are alike.

Start at `save.save` and `load.load`. `reducers` takes each kind of object apart, `rebuild` puts it together again, and
`stream` is what lies between. Nothing here knows a kernel, or the state inside libraries.
"""
